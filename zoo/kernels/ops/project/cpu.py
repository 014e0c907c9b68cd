"""out = x @ weight.T + bias, then SwiGLU or a residual, for x of [T, K] and weights of [N, K].

Weights are read where they lie, in the format they have, and all sums are fp32.

- Few rows are bound by reading the weights. One program streams up to `_FEW_COLUMNS` weight rows once and takes
  dot products along K: of a single input row, or of four input rows with two weight rows at a time.
- Many rows are bound by arithmetic. The input is transposed into panels of WIDE rows. One program owns up to
  `_MANY_ROWS` x `_MANY_COLUMNS` of the output, and widens its weights a slice of K at a time into a buffer that stays
  in cache while the register tile runs over every panel.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.kernels.cpu.launch import fp32, from_fp32, kernel
from zoo.kernels.cpu.matrix import multiply_rows, pointers, prefetch_column, read, row_of
from zoo.kernels.cpu.simd import (
    LANES,
    WIDE,
    Floats,
    Pointer,
    at,
    fill,
    given,
    inline,
    load,
    scratch,
    store,
    total,
    transpose,
)
from zoo.kernels.cpu.tile import TILE_ROWS, clear, multiply
from zoo.kernels.ops.swiglu.cpu import gate_values
from zoo.kernels.quantized import Matrix, contiguous

FEW_ROWS = WIDE // 2  # Past half a panel, the register tile wins in spite of its empty lanes.
_FEW_COLUMNS = 256
_MANY_ROWS = 512
_MANY_COLUMNS = 96  # A multiple of TILE_ROWS and of LANES, also when gate and up take half each.
_DEPTH = 128  # A panel of this depth fits the first-level cache.
_PITCH = _DEPTH + 16  # Rows a power of two apart would share cache sets.

_FEW_SUMS = (FEW_ROWS + 3) * _FEW_COLUMNS
_MANY_SUMS = _MANY_ROWS * _MANY_COLUMNS
_WIDENED = _MANY_COLUMNS * _PITCH
_SQUARE = LANES * LANES


@inline
def _finish(
    value: Floats,
    up: Floats,
    gated: bool,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    row: int,
    column: int,
    width: int,
) -> None:
    """The epilogue of one vector of outputs. When gated, `bias` holds the gate's and then the up projection's."""
    left = width - column
    if given(bias):
        value += load(bias, column, left)
        if gated:
            up += load(bias, width + column, left)
    if gated:
        value = gate_values(value, up)
    if given(residual):
        value += load(residual, row * width + column, left)
    store(out, row * width + column, value, left)


@inline
def _four_by_two(
    x: Pointer, rows: int, weight: Pointer, scales: Pointer, first: int, columns: int, depth: int, sums: Pointer
) -> None:
    half = (columns + 1) // 2
    for n0 in range(half):
        n1 = min(n0 + half, columns - 1)
        w0, w1 = row_of(weight, scales, first + n0, depth), row_of(weight, scales, first + n1, depth)
        for row in range(0, rows, 4):
            x0, x1 = at(x, row * depth), at(x, min(row + 1, rows - 1) * depth)
            x2, x3 = at(x, min(row + 2, rows - 1) * depth), at(x, min(row + 3, rows - 1) * depth)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = fill(0.0)
            for k in range(0, depth, LANES):
                left = depth - k
                prefetch_column(w0, k + depth)
                prefetch_column(w1, k + depth)
                a, b = read(w0, k, left), read(w1, k, left)
                v0, v1, v2, v3 = load(x0, k, left), load(x1, k, left), load(x2, k, left), load(x3, k, left)
                a0, a1, a2, a3 = a0 + a * v0, a1 + a * v1, a2 + a * v2, a3 + a * v3
                b0, b1, b2, b3 = b0 + b * v0, b1 + b * v1, b2 + b * v2, b3 + b * v3
            for i, (one, other) in enumerate(((a0, b0), (a1, b1), (a2, b2), (a3, b3))):
                sums[(row + i) * _FEW_COLUMNS + n0] = total(one)
                sums[(row + i) * _FEW_COLUMNS + n1] = total(other)


@inline
def _finish_few(
    sums: Pointer, up_sums: Pointer, gated: int, bias: Pointer, residual: Pointer, out: Pointer,
    row: int, first: int, columns: int, width: int,
) -> None:  # fmt: skip
    for n in range(0, columns, LANES):
        value = load(sums, row * _FEW_COLUMNS + n, columns - n)
        up_value = load(up_sums, row * _FEW_COLUMNS + n, columns - n) if gated else value
        _finish(value, up_value, gated > 0, bias, residual, out, row, first + n, width)


@inline
def one_row(
    x: Pointer, weight: Pointer, scales: Pointer, up: Pointer, up_scales: Pointer,
    bias: Pointer, residual: Pointer, out: Pointer, width: int, depth: int, gated: int, first: int, step: int,
) -> None:  # fmt: skip
    """The `step` columns from `first` of an output with one row."""
    columns = min(step, width - first)
    sums, up_sums = scratch(_FEW_COLUMNS), scratch(_FEW_COLUMNS)
    for part in range(1 + gated):
        source, factors, target = (up, up_scales, up_sums) if part else (weight, scales, sums)
        multiply_rows(x, source, factors, first, columns, depth, target)
    _finish_few(sums, up_sums, gated, bias, residual, out, 0, first, columns, width)


@inline
def few_rows(
    x: Pointer, weight: Pointer, scales: Pointer, up: Pointer, up_scales: Pointer,
    bias: Pointer, residual: Pointer, out: Pointer,
    rows: int, width: int, depth: int, gated: int, first: int, step: int,
) -> None:  # fmt: skip
    """The same of an output with up to FEW_ROWS rows."""
    columns = min(step, width - first)
    sums, up_sums = scratch(_FEW_SUMS), scratch(_FEW_SUMS)
    for part in range(1 + gated):
        source, factors, target = (up, up_scales, up_sums) if part else (weight, scales, sums)
        _four_by_two(x, rows, source, factors, first, columns, depth, target)
    for row in range(rows):
        _finish_few(sums, up_sums, gated, bias, residual, out, row, first, columns, width)


@kernel
def _one_row(
    program: int, x: Pointer, weight: Pointer, scales: Pointer, up: Pointer, up_scales: Pointer,
    bias: Pointer, residual: Pointer, out: Pointer, rows: int, width: int, depth: int, gated: int, step: int,
) -> None:  # fmt: skip
    one_row(x, weight, scales, up, up_scales, bias, residual, out, width, depth, gated, program * step, step)


@kernel
def _few_rows(
    program: int, x: Pointer, weight: Pointer, scales: Pointer, up: Pointer, up_scales: Pointer,
    bias: Pointer, residual: Pointer, out: Pointer, rows: int, width: int, depth: int, gated: int, step: int,
) -> None:  # fmt: skip
    few_rows(x, weight, scales, up, up_scales, bias, residual, out, rows, width, depth, gated, program * step, step)


def column_step(columns: int) -> int:
    """For `few_rows`: long streams, but four for each thread, so that the threads finish together."""
    return min(_FEW_COLUMNS, max(1, columns // (4 * LANES * torch.get_num_threads())) * LANES)


@kernel
def _make_panels(panel: int, x: Pointer, panels: Pointer, rows: int, depth: int, padded_depth: int) -> None:
    """panels[p, k, i] = x[p * WIDE + i, k], and 0 past the edges of x."""
    for i in range(0, WIDE, LANES):
        row = panel * WIDE + i
        for k in range(0, depth, LANES):
            target = at(panels, (panel * padded_depth + k) * WIDE + i)
            transpose(at(x, row * depth + k), depth, rows - row, depth - k, target, WIDE)


@kernel
def _many_rows(
    program: int, panels: Pointer, weight: Pointer, scales: Pointer, up: Pointer, up_scales: Pointer,
    bias: Pointer, residual: Pointer, out: Pointer,
    rows: int, width: int, depth: int, gated: int, padded_depth: int, row_step: int,
) -> None:  # fmt: skip
    step = _MANY_COLUMNS >> gated
    row_block, column_block = divmod(program, (width + step - 1) // step)
    first_row, first = row_block * row_step, column_block * step
    owned_rows, columns = min(row_step, rows - first_row), min(step, width - first)
    widened, sums = scratch(_WIDENED), scratch(_MANY_SUMS)  # [column, k] and [panel, column, WIDE]
    if columns < step:
        clear(widened, _WIDENED)

    for k in range(0, depth, _DEPTH):
        span = min(_DEPTH, depth - k)
        for part in range(1 + gated):
            for n in range(columns):
                source = row_of(up if part else weight, up_scales if part else scales, first + n, depth)
                for i in range(0, span, LANES):
                    store(widened, (part * step + n) * _PITCH + i, read(source, k + i, span - i), LANES)
                for ahead in range(k + _DEPTH, k + 2 * _DEPTH, 32):
                    prefetch_column(source, ahead)
        for row in range(0, owned_rows, WIDE):
            panel = at(panels, (first_row + row) * padded_depth + k * WIDE)
            for n in range(0, gated * step + columns, TILE_ROWS):
                multiply(
                    at(widened, n * _PITCH), _PITCH, 1, panel, span, at(sums, row * _MANY_COLUMNS + n * WIDE), k > 0
                )

    square, up_square = scratch(_SQUARE), scratch(_SQUARE)
    for row in range(0, owned_rows, LANES):
        for n in range(0, columns, LANES):
            corner = at(sums, row // WIDE * WIDE * _MANY_COLUMNS + n * WIDE + row % WIDE)
            transpose(corner, WIDE, columns - n, LANES, square, LANES)
            if gated:
                transpose(at(corner, step * WIDE), WIDE, columns - n, LANES, up_square, LANES)
            for i in range(min(LANES, owned_rows - row)):
                value = load(square, i * LANES, LANES)
                up_value = load(up_square, i * LANES, LANES) if gated else value
                _finish(value, up_value, gated > 0, bias, residual, out, first_row + row + i, first + n, width)


def project(
    x: Tensor,
    weights: Sequence[Matrix],
    biases: Sequence[Tensor] | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, ...]:
    dtype, gated = x.dtype, int(activation is not None)
    rows, depth = x.shape
    x = fp32(x).contiguous()
    residual = None if residual is None else fp32(residual).contiguous()
    if rows > FEW_ROWS:
        panels = x.new_empty(math.ceil(rows / WIDE), math.ceil(depth / LANES) * LANES, WIDE)
        _make_panels[len(panels)](x, panels, rows, depth, panels.shape[1])
        row_step = math.ceil(len(panels) / math.ceil(rows / _MANY_ROWS)) * WIDE

    outs = []
    for i in range(len(weights) - gated):
        weight = pointers(contiguous(weights[i]))
        up = pointers(contiguous(weights[1])) if gated else weight
        bias = fp32(torch.cat(tuple(biases[i : i + 1 + gated]))) if biases else None
        width = weights[i].shape[0]
        out = x.new_empty(rows, width)
        shared = (*weight, *up, bias, residual, out, rows, width, depth, gated)
        if rows > FEW_ROWS:
            programs = math.ceil(rows / row_step) * math.ceil(width / (_MANY_COLUMNS >> gated))
            _many_rows[programs](panels, *shared, panels.shape[1], row_step)
        else:
            step = column_step(width)
            (_one_row if rows == 1 else _few_rows)[math.ceil(width / step)](x, *shared, step)
        outs.append(from_fp32(out, dtype))
    return tuple(outs)
