"""`select_keys`, registered with PyTorch. Its results are integers, so it has no gradient."""

from typing import Any

import torch
from torch import Tensor

from zoo.kernels.backends import forward_kernel
from zoo.kernels.layout import PageTable, Segments
from zoo.kernels.library import register
from zoo.kernels.op import Op
from zoo.kernels.ops.select_keys import reference


def _empty_slots(q: Tensor, *others: Any) -> Tensor:
    *_, ratio, budget = others
    return q.new_empty(q.shape[0], budget + ratio - 1, dtype=torch.int32)


@register(fake=_empty_slots)
def _select_keys(
    backend: str, q: Tensor, pooled: Tensor, table: Tensor, lengths: Tensor, starts: Tensor,
    page_size: int, ratio: int, budget: int,
) -> Tensor:  # fmt: skip
    out, run = _empty_slots(q, ratio, budget), forward_kernel("select_keys", backend)
    run(q.contiguous(), pooled, PageTable(table, lengths), starts, out, page_size, ratio, budget // ratio)
    return out


def tuned(
    backend: str, q: Tensor, pooled: Tensor, table: PageTable, segments: Segments,
    *, page_size: int, ratio: int, budget: int,
) -> Tensor:  # fmt: skip
    layout = table.pages, table.lengths, segments.starts
    return _select_keys(backend, q.detach(), pooled.detach(), *layout, page_size, ratio, budget)


select_keys = Op(reference.select_keys, reference.check, tuned)
