"""Reading a weight's rows as fp32, in any format. That is known when a kernel is compiled, so no branch remains."""

from typing import Any

from zoo.kernels.cpu.simd import (
    FP8,
    INT8,
    LANES,
    PLAIN,
    WIDE,
    Floats,
    Pointer,
    at,
    fill,
    fill_wide,
    format_of,
    inline,
    load,
    load_wide,
    prefetch,
    splat,
    total,
)
from zoo.kernels.quantized import BLOCK, GROUP

Row = Any  # pointers to its values and to its scales

_BLOCK_BITS, _GROUP_BITS = BLOCK.bit_length() - 1, GROUP.bit_length() - 1
_AHEAD = 1024  # Elements to prefetch ahead: the hardware stops at the end of each page.


@inline
def row_of(weight: Pointer, scales: Pointer, n: int, depth: int) -> Row:
    if format_of(weight) == PLAIN:
        return at(weight, n * depth), scales
    if format_of(weight) == FP8:
        return at(weight, n * depth), at(scales, (n >> _BLOCK_BITS) * ((depth + BLOCK - 1) >> _BLOCK_BITS))
    groups = n * ((depth + GROUP - 1) >> _GROUP_BITS)
    return at(weight, groups * (GROUP if format_of(weight) == INT8 else GROUP // 2)), at(scales, groups)


@inline
def _scale(row: Row, k: int) -> Floats:
    return splat(row[1], k >> (_BLOCK_BITS if format_of(row[0]) == FP8 else _GROUP_BITS))


@inline
def read(row: Row, k: int, left: int) -> Floats:
    """The vector at column `k`, a multiple of LANES, with `left` columns to go."""
    if format_of(row[0]) == PLAIN:
        return load(row[0], k, left)
    return load(row[0], k, left) * _scale(row, k)


@inline
def prefetch_column(row: Row, k: int) -> None:
    prefetch(row[0], k if format_of(row[0]) <= INT8 else k >> 1)


@inline
def dot(x: Pointer, row: Row, depth: int) -> float:
    values = row[0]
    if format_of(values) == PLAIN:
        wide = fill_wide(0.0)
        for k in range(0, depth, WIDE):
            for line in range(0, WIDE, 32):
                prefetch(values, k + line + _AHEAD)
            wide += load_wide(x, k, depth - k) * load_wide(values, k, depth - k)
        return total(wide)
    result, whole = fill(0.0), depth >> _GROUP_BITS
    for group in range(whole):  # The scale multiplies the sum of a group, not each of its codes.
        k = group << _GROUP_BITS
        prefetch_column(row, k + 4 * _AHEAD)
        part = load(x, k, LANES) * load(values, k, LANES)
        for i in range(LANES, GROUP, LANES):
            part += load(x, k + i, LANES) * load(values, k + i, LANES)
        result += part * _scale(row, k)
    for k in range(whole << _GROUP_BITS, depth, LANES):
        result += load(x, k, depth - k) * read(row, k, depth - k)
    return total(result)
