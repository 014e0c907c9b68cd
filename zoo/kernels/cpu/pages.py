"""Finding, reading and writing one row of a page of keys or values, in floats or in the int8 of `int8_pages.py`."""

from typing import Any

from llvmlite import ir
from numba import types

from zoo.kernels.cpu.compiler import inline_choice
from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.simd import (
    LANES,
    ROUNDER,
    Pointer,
    at,
    fill,
    if_less,
    inline,
    largest,
    load,
    scalar,
    scratch,
    splat,
    store,
    total,
    type_of_float16,
)
from zoo.kernels.cpu.tile import copy
from zoo.kernels.int8_pages import GROUP, LARGEST_CODE


@intrinsic
def is_int8(pages: Any) -> Any:
    """Known when the kernel is compiled."""
    return types.boolean(pages), lambda context, builder, signature, args: ir.IntType(1)(pages.dtype == types.int8)


@intrinsic
def _as_halves(pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.IntType(16).as_pointer())

    return types.CPointer(type_of_float16)(pointer), emit


@inline
def row_width(pages: Pointer, dim: int) -> int:
    return dim + 2 * ((dim + GROUP - 1) // GROUP) if is_int8(pages) else dim


@inline
def locate_token(starts: Pointer, lengths: Pointer, segments: int, token: int) -> tuple[int, int]:
    """A packed token's segment, by bisection, and its position among that segment's stored tokens."""
    low, high = 0, segments
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if starts[middle] <= token else (low, middle)
    return low, lengths[low] - starts[low + 1] + token


@inline
def slot_of(pages: Pointer, position: int, page_size: int) -> int:
    """`pages` is a segment's row of the page table."""
    return pages[position // page_size] * page_size + position % page_size


@inline
def offset_of(slot: int, kv_head: int, kv_heads: int, page_size: int) -> int:
    """Where one head of a slot lies in the pages, counted in rows."""
    return (slot // page_size * kv_heads + kv_head) * page_size + slot % page_size


def _widen(row: Pointer, target: Pointer, dim: int) -> None:
    scales = _as_halves(at(row, dim))
    for i in range(0, dim, LANES):
        store(target, i, load(row, i, dim - i) * splat(scales, i // GROUP), dim - i)


def _narrow(source: Pointer, row: Pointer, dim: int) -> None:
    scales, codes = _as_halves(at(row, dim)), scratch(GROUP)
    for first in range(0, dim, GROUP):
        peaks = zeros = fill(0.0)
        for i in range(first, first + GROUP, LANES):
            x = load(source, i, dim - i)
            sizes = if_less(x, 0.0, 0.0 - x, x)
            peaks, zeros = if_less(peaks, sizes, sizes, peaks), zeros + x * 0.0  # What is not finite gives a NaN scale.
        store(scales, first // GROUP, fill(largest(peaks) + total(zeros)) * (1 / LARGEST_CODE), 1)
        scale = scalar(scales, first // GROUP)
        for i in range(0, GROUP, LANES):
            rounded = load(source, first + i, dim - first - i) / scale + ROUNDER - ROUNDER if scale > 0 else fill(0.0)
            at_most = if_less(rounded, LARGEST_CODE, rounded, LARGEST_CODE)
            store(codes, i, if_less(at_most, -LARGEST_CODE, -LARGEST_CODE, at_most), LANES)
        for i in range(min(GROUP, dim - first)):
            row[first + i] = int(codes[i])


# Both take the source, the target and the size of a head.
read_row = inline_choice(lambda row, target, dim: _widen if row.dtype == types.int8 else copy)
write_row = inline_choice(lambda source, row, dim: _narrow if row.dtype == types.int8 else copy)
