"""`paged_attention`, registered with PyTorch. It has no gradient."""

from typing import Any, NoReturn

from torch import Tensor

from zoo.kernels.backends import forward_kernel
from zoo.kernels.flat import flat_segments, leading_singles, segments_from
from zoo.kernels.layout import Pages, PageTable, Segments
from zoo.kernels.library import refuse_gradient, register
from zoo.kernels.op import Op
from zoo.kernels.ops.paged_attention import reference


@register(fake=lambda q, *others: q.new_empty(q.shape))
def _paged_attention(
    backend: str, q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor,
    starts: Tensor, parents: Tensor, longest: int, has_parents: bool, singles: int,
) -> Tensor:  # fmt: skip
    segments = segments_from(q, starts, parents, longest, has_parents, singles)
    return forward_kernel("paged_attention", backend)(q, Pages(keys, values), PageTable(table, lengths), segments)


def tuned(backend: str, q: Tensor, pages: Pages, table: PageTable, segments: Segments) -> Tensor:
    return _paged_attention(
        backend,
        q,
        pages.keys,
        pages.values,
        table.pages,
        table.lengths,
        *flat_segments(segments),
        leading_singles(segments),
    )


def differentiable(*args: Any, **kwargs: Any) -> NoReturn:
    refuse_gradient("paged_attention", "(`attention` with parent segments does)")


paged_attention = Op(reference.paged_attention, reference.check, tuned, differentiable)
