"""out = x @ weight.T + bias, then SwiGLU or a residual: the kernels behind projections and experts.

Weights are read where they lie, in the format they have. One program owns some columns of one group of rows.

- A few rows of floats are bound by reading the weights. Their kernels stream them, and take dot products along K.
- All else goes in strips (`strips.py`): in integers if the inputs may be rounded, and otherwise in floats.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads

from zoo.kernels.cpu.groups import ADDRESSES, COUNT, ENTRY, MATRIX, MOST_ROWS, START, Groups
from zoo.kernels.cpu.launch import Absent, Launch, fp32, fp32_or_bfloat16, in_dtype, indices, kernel, run
from zoo.kernels.cpu.matrix import multiply_rows, pointers, prefetch_column, read, row_of
from zoo.kernels.cpu.simd import (
    LANES,
    Pointer,
    at,
    fill,
    gate_values,
    given,
    inline,
    integer_scratch,
    load,
    pointer_to,
    prefetch,
    scratch,
    store,
    total,
)
from zoo.kernels.cpu.strip_inputs import Arithmetic, arithmetic_for, arrange_inputs, input_pitch, input_row
from zoo.kernels.cpu.strip_layout import STRIP
from zoo.kernels.cpu.strips import multiply_strip
from zoo.kernels.quantized import Matrix, format_of

_FEW_ROWS, _MOST_COLUMNS = 8, 256  # of one program that works along the weight's rows
_FEW_SUMS = _FEW_ROWS * _MOST_COLUMNS
_STRIP_SUMS = MOST_ROWS * STRIP


@inline
def _finish(
    sums: Pointer, up_sums: Pointer, gated: int, bias: Pointer, residual: Pointer, out: Pointer,
    row: int, first: int, columns: int, width: int,
) -> None:  # fmt: skip
    """The epilogue of some columns of one row. When gated, `bias` holds the gate's and then the up projection's."""
    for n in range(0, columns, LANES):
        left = columns - n
        value = load(sums, n, left)
        if given(bias):
            value += load(bias, first + n, left)
        if gated:
            up = load(up_sums, n, left)
            value = gate_values(value, up + load(bias, width + first + n, left) if given(bias) else up)
        if given(residual):
            value += load(residual, row * width + first + n, left)
        store(out, row * width + first + n, value, left)


@inline
def _matrix(values: Pointer, scales: Pointer, addresses: Pointer, entry: Pointer, part: int) -> tuple[Pointer, Pointer]:
    """These pointers or, given a table, those of the group's own matrix. Part 1 is the up projection."""
    if not given(addresses):
        return values, scales
    found = at(addresses, entry[MATRIX] * ADDRESSES + 2 * part)
    return pointer_to(found[0], values), pointer_to(found[1], scales)


@inline
def _four_by_two(
    x: Pointer, sources: Pointer, start: int, rows: int, weight: Pointer, scales: Pointer,
    first: int, columns: int, depth: int, sums: Pointer,
) -> None:  # fmt: skip
    half, last = (columns + 1) // 2, start + rows - 1
    for n0 in range(half):
        n1 = min(n0 + half, columns - 1)
        w0, w1 = row_of(weight, scales, first + n0, depth), row_of(weight, scales, first + n1, depth)
        for row in range(start, start + rows, 4):
            x0, x1 = input_row(x, sources, row, depth), input_row(x, sources, min(row + 1, last), depth)
            x2 = input_row(x, sources, min(row + 2, last), depth)
            x3 = input_row(x, sources, min(row + 3, last), depth)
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
                sums[(row - start + i) * _MOST_COLUMNS + n0] = total(one)
                sums[(row - start + i) * _MOST_COLUMNS + n1] = total(other)


@inline
def _row_by_row(
    x: Pointer, sources: Pointer, start: int, rows: int, weight: Pointer, scales: Pointer,
    first: int, columns: int, depth: int, sums: Pointer,
) -> None:  # fmt: skip
    for i in range(rows):
        inputs = input_row(x, sources, start + i, depth)
        multiply_rows(inputs, weight, scales, first, columns, depth, at(sums, i * _MOST_COLUMNS))


def _along_rows(name: str, multiply: Any) -> kernel:
    def program_of_product(
        program: int, x: Pointer, sources: Pointer, weight: Pointer, scales: Pointer, up: Pointer, up_scales: Pointer,
        addresses: Pointer, groups: Pointer, bias: Pointer, residual: Pointer, out: Pointer,
        width: int, depth: int, gated: int, rows: int, step: int,
    ) -> None:  # fmt: skip
        index, block = divmod(program, (width + step - 1) // step)
        entry, first = at(groups, index * ENTRY), block * step
        start, end = (entry[START], entry[START] + entry[COUNT]) if given(groups) else (0, rows)
        columns, sums, up_sums = min(step, width - first), scratch(_FEW_SUMS), scratch(_FEW_SUMS)
        for row in range(start, end, _FEW_ROWS):
            count = min(_FEW_ROWS, end - row)
            for part in range(1 + gated):
                values, factors = _matrix(up if part else weight, up_scales if part else scales, addresses, entry, part)
                multiply(x, sources, row, count, values, factors, first, columns, depth, up_sums if part else sums)
            for i in range(count):
                _finish(
                    at(sums, i * _MOST_COLUMNS), at(up_sums, i * _MOST_COLUMNS), gated, bias, residual, out,
                    row + i, first, columns, width,
                )  # fmt: skip

    program_of_product.__name__ = name
    return kernel(program_of_product)


_one_row, _few_rows = _along_rows("_one_row", _row_by_row), _along_rows("_few_rows", _four_by_two)


@kernel
def _strips(
    program: int, inputs: Pointer, weight: Pointer, scales: Pointer, up: Pointer, up_scales: Pointer,
    addresses: Pointer, groups: Pointer, bias: Pointer, residual: Pointer, out: Pointer,
    width: int, depth: int, gated: int, tokens: int, row_step: int,
) -> None:  # fmt: skip
    index, strip = divmod(program, (width + STRIP - 1) // STRIP)
    entry, start, count = at(groups, index * ENTRY), index * row_step, min(row_step, tokens - index * row_step)
    if given(groups):
        start, count = entry[START], entry[COUNT]
    if count <= 0:
        return
    sums, up_sums, rows = scratch(_STRIP_SUMS), scratch(_STRIP_SUMS), integer_scratch(STRIP)
    own_inputs, first = at(inputs, start * input_pitch(inputs)), strip * STRIP
    for n in range(STRIP):
        rows[n] = min(first + n, width - 1)
    for offset in range(start * width + first, (start + count) * width, width):
        for n in range(0, STRIP, 16):
            prefetch(out, offset + n)
            prefetch(residual if given(residual) else out, offset + n)
    for part in range(1 + gated):
        values, factors = _matrix(up if part else weight, up_scales if part else scales, addresses, entry, part)
        target = up_sums if part else sums
        multiply_strip(own_inputs, tokens, count, values, factors, rows, depth, target, first + STRIP < width)
    for i in range(count):
        _finish(
            at(sums, i * STRIP), at(up_sums, i * STRIP), gated, bias, residual, out,
            start + i, first, min(STRIP, width - first), width,
        )  # fmt: skip


def _along_rows_for(rows: int, weight: Matrix, arithmetic: Arithmetic) -> kernel | None:
    """None where strips are faster, as they are for packed blocks from two rows on: they decode each block once."""
    if arithmetic[0] == torch.uint8:
        return None
    if rows == 1:
        return _one_row
    format = format_of(weight)
    is_simple = format is None or not (format.packing or format.weights_per_value > 1)
    return _few_rows if rows <= _FEW_ROWS and is_simple and arithmetic[0] == torch.float32 else None


def _column_step(columns: int) -> int:
    """Several programs for each thread, so that the threads finish together."""
    return min(_MOST_COLUMNS, max(1, columns // (16 * 8 * get_num_threads())) * 8)


class Inputs:
    """The rows that some products share. Each kind of arithmetic arranges them once."""

    def __init__(
        self, x: Tensor, round_for_bits: int, groups: Groups | None = None, sources: Tensor | None = None
    ) -> None:
        """With `groups`, each has a matrix of its own. `sources` lists the rows of x to take, if not all."""
        self._x = fp32_or_bfloat16(x).contiguous()
        self._round_for_bits, self._groups, self._sources = round_for_bits, groups, sources
        self._rows = len(x if sources is None else sources)
        self._arranged: dict[Arithmetic, Tensor] = {}

    def times(self, weights: Sequence[Matrix], addresses: Tensor | None = None) -> Tensor:
        """The product that `prepare` describes."""
        out, launch = self.prepare(weights, addresses=addresses)
        run(launch)
        return out

    def prepare(
        self, weights: Sequence[Matrix], bias: Tensor | None = None, residual: Tensor | None = None,
        addresses: Tensor | None = None,
    ) -> tuple[Tensor, Launch]:  # fmt: skip
        """The launch of the product with one contiguous weight, or of the SwiGLU of two, and the tensor that it fills.

        That is bfloat16 if x is, and otherwise fp32. With groups, `weights` stand for the matrices at `addresses`.
        """
        (width, depth), groups, rows = weights[0].shape, self._groups, self._rows
        out = self._x.new_empty(rows, width)
        shared = (
            *pointers(weights[0]), *pointers(weights[-1]),
            indices(addresses), indices(groups.table if groups else None),
            bias, Absent(out.dtype) if residual is None else in_dtype(residual, out.dtype).contiguous(), out,
            width, depth, len(weights) - 1, rows,
        )  # fmt: skip
        count = len(groups.table) if groups else math.ceil(rows / MOST_ROWS)
        arithmetic = arithmetic_for(out.dtype, weights[0], self._round_for_bits)
        if dot_products := _along_rows_for(groups.most_rows if groups else rows, weights[0], arithmetic):
            step = _column_step(width * count)
            x = self._x if isinstance(weights[0], Tensor) else fp32(self._x)
            return out, dot_products.prepare(count * math.ceil(width / step), x, indices(self._sources), *shared, step)
        if arithmetic not in self._arranged:
            self._arranged[arithmetic] = arrange_inputs(self._x, arithmetic, self._sources)
        row_step = min(MOST_ROWS, math.ceil(rows / count / 12) * 12) if rows else 0  # Even blocks of whole tiles.
        return out, _strips.prepare(count * math.ceil(width / STRIP), self._arranged[arithmetic], *shared, row_step)
