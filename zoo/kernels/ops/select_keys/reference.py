import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect_packed, expect_pooled, expect_table
from zoo.kernels.layout import PageTable, Segments

_QUERY_BLOCK = 256  # Bounds the scores held at once.


def select_keys(
    q: Tensor, pooled: Tensor, table: PageTable, segments: Segments, *, page_size: int, ratio: int, budget: int
) -> Tensor:
    """The slots of the tokens that each query of an indexer attends to, in the order of the tokens, and then -1.

    q: [T, heads, D]; `pooled` is what `pool_keys` filled. Returns int32 [T, budget + ratio - 1].
    A group's score is the sum over heads of relu(q . its pooled key), in fp32. A query takes the best `budget / ratio`
    groups that are complete with its own token, the earlier among equals, and the tokens of the unfinished group.
    """
    results, pooled_rows = [], pooled.flatten(0, 1)
    spans = itertools.pairwise(segments.starts.tolist())
    for pages, length, (start, end) in zip(table.pages, table.lengths.tolist(), spans, strict=True):
        positions = torch.arange(length, device=q.device)
        slots = pages[positions // page_size] * page_size + positions % page_size
        keys = pooled_rows[slots[ratio - 1 :: ratio] // (page_size // pooled.shape[1])].float()
        counts = positions[length - end + start :, None] + 1
        for queries, count in zip(q[start:end].split(_QUERY_BLOCK), counts.split(_QUERY_BLOCK), strict=True):
            scores = torch.einsum("qhd,gd->qhg", queries.detach().float(), keys).relu().sum(1)
            scores = scores.masked_fill(positions[: len(keys)] >= count // ratio, -math.inf)
            best = scores.argsort(descending=True, stable=True)[:, : budget // ratio]
            in_groups = (best[:, :, None] * ratio + torch.arange(ratio, device=q.device)).flatten(1)
            tail = count // ratio * ratio + torch.arange(ratio - 1, device=q.device)
            chosen = torch.cat([in_groups.where(in_groups < count // ratio * ratio, length), tail], 1)
            chosen = F.pad(chosen, (0, budget + ratio - 1 - chosen.shape[1]), value=length).sort().values
            results.append(slots[chosen.clamp(max=length - 1)].where(chosen < count, -1))
    return torch.cat(results).int()


def check(
    q: Tensor, pooled: Tensor, table: PageTable, segments: Segments, *, page_size: int, ratio: int, budget: int
) -> None:
    expect_packed("q", q, segments, None, None)
    expect_pooled(pooled, q.shape[2], page_size, ratio)
    expect_table(table, segments)
    if budget < ratio or budget % ratio:
        raise KernelError(f"budget must be a multiple of the ratio, {ratio}, not {budget}")
