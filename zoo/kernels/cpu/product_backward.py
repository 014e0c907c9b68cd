"""dx = dy @ weight for each group, with dy [P, N] and weights [N, K] in any format.

One program owns `_ROWS` rows of one group and `_COLUMNS` of dx. It widens `_DEPTH` rows of the weight at a time into
panels for the register tile, so no wide copy of a weight ever exists.
"""

import math

import torch
from torch import Tensor

from zoo.kernels.cpu.groups import ADDRESSES, COUNT, ENTRY, MATRIX, START, Groups, address_table, column_pitches
from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.matrix import block_column_bits, is_quantized, pointers, prefetch_column, read, row_of
from zoo.kernels.cpu.simd import (
    LANES,
    WIDE,
    Pointer,
    at,
    inline,
    load,
    load_wide,
    pointer_to,
    scalar,
    scratch,
    store,
    transpose,
)
from zoo.kernels.cpu.tile import TILE_ROWS, clear, copy, multiply
from zoo.kernels.layout import Matrices

_ROWS, _COLUMNS, _DEPTH = 56 * TILE_ROWS, 256, 128
_SUMS, _PANELS, _TILE = _ROWS * _COLUMNS, _DEPTH * _COLUMNS, TILE_ROWS * _DEPTH


@inline
def _place(column: int, rows: int) -> int:
    """Of a column's first value, in panels of [rows, WIDE]."""
    return column // WIDE * WIDE * rows + column % WIDE


@inline
def _widen(
    weight: Pointer, scales: Pointer, panels: Pointer, n: int, span: int, first: int, columns: int, depth: int
) -> None:
    """For an expert's few rows this takes as long as the products, so whole panels are read without a mask."""
    whole = columns // WIDE * WIDE
    for i in range(span):
        source, later = row_of(weight, scales, n + i, depth), row_of(weight, scales, n + i + 8, depth)
        for c in range(0, whole, WIDE):
            for lane in range(0, WIDE, 16):
                prefetch_column(later, first + c + lane)
            for lane in range(0, WIDE, LANES):
                store(panels, c * _DEPTH + i * WIDE + lane, read(source, first + c + lane, LANES), LANES)
        for c in range(whole, columns, LANES):
            store(panels, _place(c, _DEPTH) + i * WIDE, read(source, first + c, columns - c), LANES)


@inline
def _widen_transposed(
    weight: Pointer, scales: Pointer, panels: Pointer, n: int, span: int, first: int, columns: int,
    pitch: int, scale_pitch: int,
) -> None:  # fmt: skip
    for c in range(0, columns, LANES):
        for i in range(0, span, LANES):
            square = at(panels, _place(c, _DEPTH) + i * WIDE)
            transpose(at(weight, (first + c) * pitch + n + i), pitch, columns - c, span - i, square, WIDE)
            if is_quantized(weight):
                bits = block_column_bits(weight)
                scale = scalar(scales, ((first + c) >> bits) * scale_pitch + (n >> bits))
                for row in range(LANES):
                    store(square, row * WIDE, load(square, row * WIDE, LANES) * scale, LANES)


@kernel
def _pull_back(
    program: int, grad: Pointer, like: Pointer, scales_like: Pointer, addresses: Pointer, table: Pointer,
    out: Pointer, width: int, depth: int, pitch: int, scale_pitch: int,
) -> None:  # fmt: skip
    index, block = divmod(program, (depth + _COLUMNS - 1) // _COLUMNS)
    entry, first = at(table, index * ENTRY), block * _COLUMNS
    found = at(addresses, entry[MATRIX] * ADDRESSES)
    weight, scales = pointer_to(found[0], like), pointer_to(found[1], scales_like)
    start, rows, columns = entry[START], entry[COUNT], min(_COLUMNS, depth - first)
    panels, sums, tile = scratch(_PANELS), scratch(_SUMS), scratch(_TILE)
    clear(tile, _TILE)
    if columns % WIDE:
        clear(panels, _PANELS)
    for n in range(0, width, _DEPTH):
        span = min(_DEPTH, width - n)
        if pitch:
            _widen_transposed(weight, scales, panels, n, span, first, columns, pitch, scale_pitch)
        else:
            _widen(weight, scales, panels, n, span, first, columns, depth)
        for row in range(0, rows, TILE_ROWS):
            for i in range(min(TILE_ROWS, rows - row)):
                copy(at(grad, (start + row + i) * width + n), at(tile, i * _DEPTH), span)
            for c in range(0, columns, WIDE):
                multiply(tile, _DEPTH, 1, at(panels, c * _DEPTH), span, at(sums, c * _ROWS + row * WIDE), n > 0)
    for row in range(rows):
        for c in range(0, columns, WIDE):
            store(out, (start + row) * depth + first + c, load_wide(sums, c * _ROWS + row * WIDE, WIDE), columns - c)


def input_gradient(grad: Tensor, weights: Matrices, counts: Tensor) -> Tensor:
    like, table = weights[0], Groups.of(counts.tolist(), _ROWS).table
    out = grad.new_empty(len(grad), like.shape[1], dtype=torch.float32)
    if len(table):
        _pull_back[len(table) * math.ceil(like.shape[1] / _COLUMNS)](
            fp32(grad), *pointers(like), address_table([weights]), table, out, *like.shape, *column_pitches(like)
        )
    return out.to(grad.dtype)
