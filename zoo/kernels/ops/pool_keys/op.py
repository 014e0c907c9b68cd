"""`pool_keys`, registered with PyTorch."""

from torch import Tensor

from zoo.kernels.backends import forward_kernel
from zoo.kernels.layout import PageTable, Segments, unit_stride
from zoo.kernels.library import register
from zoo.kernels.op import Op
from zoo.kernels.ops.pool_keys import reference


@register(fake=lambda *arguments: None, mutates=("raw", "pooled"))
def _pool_keys(
    backend: str, k: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float,
    raw: Tensor, pooled: Tensor, slots: Tensor, table: Tensor, lengths: Tensor, starts: Tensor, ratio: int,
) -> None:  # fmt: skip
    cos, sin, weight, slots = (tensor.contiguous() for tensor in (cos, sin, weight, slots))
    run = forward_kernel("pool_keys", backend)
    run(unit_stride(k), cos, sin, weight, eps, raw, pooled, slots, PageTable(table, lengths), starts, ratio)


def tuned(
    backend: str, k: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float,
    raw: Tensor, pooled: Tensor, slots: Tensor, table: PageTable, segments: Segments, *, ratio: int,
) -> None:  # fmt: skip
    inputs = (tensor.detach() for tensor in (k, cos, sin, weight))
    _pool_keys(backend, *inputs, float(eps), raw, pooled, slots, table.pages, table.lengths, segments.starts, ratio)


pool_keys = Op(reference.pool_keys, reference.check, tuned)
