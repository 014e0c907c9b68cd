"""Checks of an op's arguments. The kernels read raw memory, so every shape is checked before they run."""

import itertools
import math

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.int8_pages import row_width
from zoo.kernels.layout import Pages, PageTable, Segments, States, state_tensors
from zoo.kernels.quantized import Matrix


def expect(name: str, tensor: Tensor | None, *shape: int | None, dtype: torch.dtype | None = None) -> None:
    """Require this shape (None is any size) and `dtype` (by default any float) of a tensor that is given."""
    if tensor is None:
        return
    _expect_shape(name, tensor.shape, shape)
    if not (tensor.is_floating_point() and tensor.itemsize > 1 if dtype is None else tensor.dtype == dtype):
        raise KernelError(f"{name} must be {dtype or 'floating point, in 16 bits or more'}, not {tensor.dtype}")


def _expect_shape(name: str, actual: torch.Size, shape: tuple[int | None, ...]) -> None:
    if actual == shape:
        return
    if len(actual) == len(shape):
        for axis, size in enumerate(shape):
            if size is not None and size != actual[axis]:
                break
        else:
            return
    wanted = ", ".join("any" if size is None else str(size) for size in shape)
    raise KernelError(f"{name} must have shape [{wanted}], not {list(actual)}")


def expect_matrix(name: str, weight: Matrix, *shape: int | None) -> None:
    if isinstance(weight, Tensor):
        expect(name, weight, *shape)
    else:
        weight.check()
        _expect_shape(name, weight.shape, shape)


def expect_pages(pages: Pages, kv_heads: int | None, dim: int) -> None:
    dtype = torch.int8 if pages.keys.dtype == torch.int8 else None
    expect("pages.keys", pages.keys, None, kv_heads, None, row_width(dim, pages.keys.dtype), dtype=dtype)
    if dtype and dim % 2:
        raise KernelError(f"pages of int8 need heads of an even size, not {dim}")
    expect("pages.values", pages.values, *pages.keys.shape, dtype=pages.keys.dtype)
    if not (pages.keys.is_contiguous() and pages.values.is_contiguous()):
        raise KernelError("pages must be contiguous")


def expect_pooled(pooled: Tensor, dim: int, page_size: int, ratio: int) -> None:
    expect("pooled", pooled, None, None, dim)
    rows = pooled.shape[1]
    if not (0 < rows <= page_size <= rows * ratio and page_size % rows == 0 and pooled.is_contiguous()):
        raise KernelError(f"pooled must be contiguous, and its rows must divide a page into runs of at most {ratio}")


def expect_table(table: PageTable, segments: Segments) -> None:
    expect("table.pages", table.pages, len(segments), None, dtype=torch.int32)
    expect("table.lengths", table.lengths, len(segments), dtype=torch.int32)
    if table.pages.stride(1) != 1 or not table.lengths.is_contiguous():
        raise KernelError("the rows of a page table must be contiguous")


def expect_table_within(table: PageTable, starts: Tensor, pages: int, page_size: int) -> None:
    """For the CPU kernels, which can look at the table's entries without waiting for a device."""
    spans = itertools.pairwise(starts.tolist())
    for row, length, (start, end) in zip(table.pages.tolist(), table.lengths.tolist(), spans, strict=True):
        used = row[: math.ceil(length / page_size)]
        if not (end - start <= length <= len(row) * page_size and min(used) >= 0 and max(used) < pages):
            raise KernelError(f"the table must hold each segment's own tokens, in pages from 0 to {pages - 1}")


def expect_packed(name: str, x: Tensor, segments: Segments, *shape: int | None) -> None:
    expect(name, x, segments.tokens, *shape)
    expect("segments.starts", segments.starts, len(segments) + 1, dtype=torch.int32)
    expect("segments.parents", segments.parents, None, dtype=torch.int32)
    if not (segments.starts.is_contiguous() and segments.parents.is_contiguous()):
        raise KernelError("the tensors of segments must be contiguous; make them with Segments.of")


def expect_states(states: States | None, snapshots: Tensor | None, segments: Segments, *shape: int) -> None:
    expect("snapshots", snapshots, segments.tokens, *shape, dtype=torch.float32)
    if states is not None:
        expect("states.initial", states.initial, None, *shape, dtype=torch.float32)
        expect("states.final", states.final, None, *shape, dtype=torch.float32)
        expect("states.read", states.read, len(segments), dtype=torch.int32)
        expect("states.write", states.write, len(segments), dtype=torch.int32)
    if not all(x is None or x.is_contiguous() for x in (snapshots, *state_tensors(states))):
        raise KernelError("states and snapshots must be contiguous")


def expect_slots(name: str, slots: Tensor, count: int) -> None:
    """For the CPU kernels, which can look at indices without waiting for a device. Negative ones mean no slot."""
    if max(slots.tolist(), default=-1) >= count:
        raise KernelError(f"{name} must be below {count}")


def expect_state_slots(states: States | None) -> None:
    if states is not None:
        expect_slots("states.read", states.read, states.initial.shape[0])
        expect_slots("states.write", states.write, states.final.shape[0])


def expect_groups(heads: int, kv_heads: int) -> None:
    if kv_heads < 1 or heads % kv_heads:
        raise KernelError(f"{heads} heads cannot be shared evenly among {kv_heads} key heads")
