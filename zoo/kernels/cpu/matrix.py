"""Reading a weight's rows as fp32, in any format.

The format is part of the type of the pointer to the values, so it is known when a kernel is compiled, and no branch on
it remains in the machine code.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from torch import Tensor

from zoo.kernels.cpu.compiler import inline_choice
from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.launch import CodePointer, Codes
from zoo.kernels.cpu.simd import (
    LANES,
    WIDE,
    Floats,
    Pointer,
    at,
    fill,
    fill_wide,
    inline,
    load,
    load_wide,
    prefetch,
    splat,
    total,
)
from zoo.kernels.format import FORMATS, CpuDecoder, Format
from zoo.kernels.quantized import Matrix

Row = Any  # pointers to its values and to its scales

_RUN = 32  # Columns whose products are summed before their scale is applied.
_AHEAD = 1024  # Elements to prefetch ahead: the hardware stops at the end of each page.


def pointers(weight: Matrix) -> tuple[Tensor | Codes, Tensor | None]:
    """A weight as two arguments of a kernel: its values and its scales."""
    if isinstance(weight, Tensor):
        return weight, None
    return Codes(weight.values, FORMATS[weight.format]), weight.scales


def _constant(of_format: Callable[[Format], int], if_plain: int = 0) -> Any:
    """A function for kernels that gives a fact about the format of a pointer."""

    @intrinsic
    def constant(values: Any) -> Any:
        value = of_format(values.format) if isinstance(values, CodePointer) else if_plain
        return types.int64(values), lambda context, builder, signature, args: ir.IntType(64)(int(value))

    return constant


is_quantized = _constant(lambda format: True)
_is_padded = _constant(lambda format: not format.transposable)
# Sizes are given as shifts, because a signed division would cost several instructions.
block_row_bits = _constant(lambda format: format.block[0].bit_length() - 1)
block_column_bits = _constant(lambda format: format.block[1].bit_length() - 1)
_values_per_block = _constant(lambda format: format.values_per_block, if_plain=1)
_scales_per_block = _constant(lambda format: format.scales_per_block)


@inline
def row_of(values: Pointer, scales: Pointer, n: int, depth: int) -> Row:
    if not is_quantized(values):
        return at(values, n * depth), scales
    bits = block_column_bits(values)
    blocks = (depth + (1 << bits) - 1) >> bits
    length = blocks * _values_per_block(values) if _is_padded(values) else depth
    return at(values, n * length), at(scales, (n >> block_row_bits(values)) * blocks * _scales_per_block(values))


@inline
def prefetch_column(row: Row, k: int) -> None:
    prefetch(row[0], k * _values_per_block(row[0]) >> block_column_bits(row[0]))


def _read_plain(values: Pointer, scales: Pointer, column: int, left: int) -> Floats:
    return load(values, column, left)


def read_scaled(values: Pointer, scales: Pointer, column: int, left: int) -> Floats:
    """The decoder of any format that has one value for each weight, times the scale of its block."""
    return load(values, column, left) * splat(scales, column >> block_column_bits(values))


def _multiply_plain_rows(
    x: Pointer, values: Pointer, scales: Pointer, first: int, count: int, depth: int, sums: Pointer
) -> None:
    for n in range(count):
        row = at(values, (first + n) * depth)
        products = fill_wide(0.0)
        for k in range(0, depth, WIDE):
            for line in range(0, WIDE, 32):
                prefetch(row, k + line + _AHEAD)
            products += load_wide(x, k, depth - k) * load_wide(row, k, depth - k)
        sums[n] = total(products)


def _multiply_decoded_rows(
    x: Pointer, values: Pointer, scales: Pointer, first: int, count: int, depth: int, sums: Pointer
) -> None:
    for n in range(count):
        row = row_of(values, scales, first + n, depth)
        products = fill(0.0)
        for k in range(0, depth, LANES):
            prefetch_column(row, k + 4 * _AHEAD)
            products += load(x, k, depth - k) * read(row, k, depth - k)
        sums[n] = total(products)


def multiply_scaled_rows(
    x: Pointer, values: Pointer, scales: Pointer, first: int, count: int, depth: int, sums: Pointer
) -> None:
    """Goes with `read_scaled`. A scale multiplies the sum of a run of columns, and not each of its values."""
    in_runs = depth & -_RUN
    for n in range(count):
        row = row_of(values, scales, first + n, depth)
        products = fill(0.0)
        for k in range(0, in_runs, _RUN):
            prefetch_column(row, k + 4 * _AHEAD)
            run = load(x, k, LANES) * load(row[0], k, LANES)
            for i in range(LANES, _RUN, LANES):
                run += load(x, k + i, LANES) * load(row[0], k + i, LANES)
            products += run * splat(row[1], k >> block_column_bits(values))
        for k in range(in_runs, depth, LANES):
            products += load(x, k, depth - k) * read(row, k, depth - k)
        sums[n] = total(products)


@functools.cache
def _decoder(values: types.Type) -> CpuDecoder:
    if isinstance(values, CodePointer):
        return values.format.cpu_decoder()
    return CpuDecoder(_read_plain, _multiply_plain_rows)


_decode = inline_choice(lambda values, *others: _decoder(values).read)
# One row of inputs times `count` adjacent rows of a weight. It has the parameters of `multiply_scaled_rows`.
multiply_rows = inline_choice(lambda x, values, *others: _decoder(values).multiply_rows or _multiply_decoded_rows)


@inline
def read(row: Row, k: int, left: int) -> Floats:
    """The vector of weights at column `k`, a multiple of LANES, with `left` columns to go."""
    return _decode(row[0], row[1], k, left)
