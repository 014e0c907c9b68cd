import math

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect, expect_groups, expect_packed
from zoo.kernels.layout import Segments

_QUERY_BLOCK = 1024  # Bounds the scores held at once.


def attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, *, causal: bool = True, lse: Tensor | None = None
) -> Tensor:
    """softmax(q k^T / sqrt(D)) v within each segment, which also sees all the keys of its ancestors.

    q: [T, heads, D]; k, v: [T, kv_heads, D]; consecutive query heads share a key head. Returns [T, heads, D].
    `lse`, a contiguous fp32 [T, heads], is filled with the log-sum-exp of each query's scores if it is given.
    """
    starts, parents = segments.starts.tolist(), segments.parents.tolist()
    results = []
    for segment, ancestor in enumerate(parents):
        rows = slice(starts[segment], starts[segment + 1])
        seen = [rows]
        while ancestor >= 0:
            seen.insert(0, slice(starts[ancestor], starts[ancestor + 1]))
            ancestor = parents[ancestor]
        keys, values = torch.cat([k[rows] for rows in seen]), torch.cat([v[rows] for rows in seen])
        results += attend(q[rows], keys, values, causal)
    if lse is not None:
        lse.copy_(torch.cat([sums for _, sums in results]))
    return torch.cat([out for out, _ in results])


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> list[tuple[Tensor, Tensor]]:
    """Output and log-sum-exp of each block of one sequence's queries, which belong to its last keys."""
    group = q.shape[1] // k.shape[1]
    k, v = k.float().repeat_interleave(group, 1), v.float().repeat_interleave(group, 1)
    order = torch.arange(len(k), device=q.device)
    results = []
    for block, positions in zip(q.split(_QUERY_BLOCK), order[len(k) - len(q) :].split(_QUERY_BLOCK), strict=True):
        scores = torch.einsum("qhd,khd->hqk", block.float(), k) / math.sqrt(q.shape[2])
        if causal:
            scores = scores.masked_fill(order > positions[:, None], -math.inf)
        results.append((torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(q.dtype), scores.logsumexp(-1).T))
    return results


def check(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, *, causal: bool = True, lse: Tensor | None = None
) -> None:
    expect_packed("q", q, segments, None, None)
    expect("k", k, q.shape[0], None, q.shape[2], dtype=q.dtype)
    expect("v", v, *k.shape, dtype=q.dtype)
    expect("lse", lse, *q.shape[:2], dtype=torch.float32)
    expect_groups(q.shape[1], k.shape[1])
    if lse is not None and not lse.is_contiguous():
        raise KernelError("lse must be contiguous")
