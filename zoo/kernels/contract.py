"""Checks of an op's arguments. The kernels read raw memory, so every shape is checked before they run."""

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.layout import Pages, Segments


def expect(name: str, tensor: Tensor | None, *shape: int | None, dtype: torch.dtype | None = None) -> None:
    """Require this shape (None is any size) and `dtype` (by default any float) of a tensor that is given."""
    if tensor is None:
        return
    actual = tensor.shape
    if actual != shape and (
        len(actual) != len(shape) or any(size not in (None, real) for size, real in zip(shape, actual, strict=True))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise KernelError(f"{name} must have shape [{wanted}], not {list(actual)}")
    if not (tensor.is_floating_point() if dtype is None else tensor.dtype == dtype):
        raise KernelError(f"{name} must be {dtype or 'floating point'}, not {tensor.dtype}")


def expect_pages(pages: Pages, kv_heads: int | None, dim: int) -> None:
    expect("pages.keys", pages.keys, None, kv_heads, None, dim)
    expect("pages.values", pages.values, *pages.keys.shape, dtype=pages.keys.dtype)
    if not (pages.keys.is_contiguous() and pages.values.is_contiguous()):
        raise KernelError("pages must be contiguous")


def expect_queries(q: Tensor, segments: Segments) -> None:
    expect("q", q, segments.tokens, None, None)
    expect("segments.starts", segments.starts, len(segments) + 1, dtype=torch.int32)
    expect("segments.parents", segments.parents, None, dtype=torch.int32)


def expect_groups(heads: int, kv_heads: int) -> None:
    if kv_heads < 1 or heads % kv_heads:
        raise KernelError(f"{heads} query heads cannot be shared evenly among {kv_heads} key heads")
