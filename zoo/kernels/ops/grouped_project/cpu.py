"""Consecutive groups of rows of x [P, K], each times its own matrix [N, K], which is read where it lies.

One launch runs over a table with the addresses and the rows of the matrices in use. One program owns a block of one
group's output columns.

- Weights of [out, in] take the projection's dot products. A group with many rows takes its register tile instead.
- Weights of [in, out] have the outputs along the vector lanes: a row of them is scaled by one input and added.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect_matrix
from zoo.kernels.cpu.groups import COUNT, ENTRY, START, address_table, column_pitches
from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.matrix import block_column_bits, is_quantized, pointers
from zoo.kernels.cpu.simd import (
    WIDE,
    Floats,
    Pointer,
    at,
    fill_wide,
    inline,
    load_wide,
    pointer_to,
    prefetch,
    scalar,
    scratch,
    store,
)
from zoo.kernels.cpu.tape import on_host
from zoo.kernels.cpu.tile import TILE_ROWS, multiply
from zoo.kernels.layout import Matrices
from zoo.kernels.ops.project.cpu import FEW_ROWS, column_step, few_rows, one_row, project
from zoo.kernels.ops.swiglu.cpu import gate_values

# The block that one program takes at a time from weights of [in, out].
_ROWS, _COLUMNS, _DEPTH = 8 * TILE_ROWS, 512, 32
_SUMS, _PANELS = _ROWS * _COLUMNS, _DEPTH * _COLUMNS


@kernel
def _row_major(
    program: int, x: Pointer, like: Pointer, scales_like: Pointer, table: Pointer, out: Pointer,
    width: int, depth: int, gated: int, step: int,
) -> None:  # fmt: skip
    index, block = divmod(program, (width + step - 1) // step)
    entry, nothing = at(table, index * ENTRY), pointer_to(0, x)
    weight, scales = pointer_to(entry[0], like), pointer_to(entry[1], scales_like)
    up, up_scales = pointer_to(entry[2], like), pointer_to(entry[3], scales_like)
    inputs, outputs, first = at(x, entry[START] * depth), at(out, entry[START] * width), block * step
    if entry[COUNT] == 1:
        one_row(inputs, weight, scales, up, up_scales, nothing, nothing, outputs, width, depth, gated, first, step)
    else:
        few_rows(
            inputs, weight, scales, up, up_scales, nothing, nothing, outputs,
            entry[COUNT], width, depth, gated, first, step,
        )  # fmt: skip


@inline
def _read_across(weight: Pointer, scales: Pointer, k: int, n: int, left: int, pitch: int, scale_pitch: int) -> Floats:
    for line in range(0, WIDE, 32):
        prefetch(weight, (k + 4) * pitch + n + line)
    if not is_quantized(weight):
        return load_wide(weight, k * pitch + n, left)
    bits = block_column_bits(weight)
    return load_wide(weight, k * pitch + n, left) * scalar(scales, (k >> bits) * scale_pitch + (n >> bits))


@inline
def _scale_and_add(
    x: Pointer, rows: int, weight: Pointer, scales: Pointer, columns: int, depth: int,
    pitch: int, scale_pitch: int, sums: Pointer,
) -> None:  # fmt: skip
    """sums[n // WIDE, row, n % WIDE] = the sum over k of x[row, k] * weight[k * pitch + n]."""
    if rows == 1:
        for n in range(0, columns, WIDE):
            store(sums, n * _ROWS, fill_wide(0.0), WIDE)
        for k in range(depth):
            for n in range(0, columns, WIDE):
                values = _read_across(weight, scales, k, n, columns - n, pitch, scale_pitch)
                store(sums, n * _ROWS, load_wide(sums, n * _ROWS, WIDE) + x[k] * values, WIDE)
        return
    panels = scratch(_PANELS)
    for k in range(0, depth, _DEPTH):
        span = min(_DEPTH, depth - k)
        for i in range(span):
            for n in range(0, columns, WIDE):
                values = _read_across(weight, scales, k + i, n, columns - n, pitch, scale_pitch)
                store(panels, n * _DEPTH + i * WIDE, values, WIDE)
        for n in range(0, columns, WIDE):
            for row in range(0, rows, TILE_ROWS):
                target = at(sums, n * _ROWS + row * WIDE)
                multiply(at(x, row * depth + k), depth, 1, at(panels, n * _DEPTH), span, target, k > 0)


@kernel
def _column_major(
    program: int, x: Pointer, like: Pointer, scales_like: Pointer, table: Pointer, out: Pointer,
    width: int, depth: int, gated: int, pitch: int, scale_pitch: int,
) -> None:  # fmt: skip
    index, block = divmod(program, (width + _COLUMNS - 1) // _COLUMNS)
    entry, first = at(table, index * ENTRY), block * _COLUMNS
    end, columns = entry[START] + entry[COUNT], min(_COLUMNS, width - first)
    sums, up_sums = scratch(_SUMS), scratch(_SUMS)
    for start in range(entry[START], end, _ROWS):
        rows = min(_ROWS, end - start)
        for part in range(1 + gated):
            weight = at(pointer_to(entry[2 * part], like), first)
            scales = at(pointer_to(entry[2 * part + 1], scales_like), first >> block_column_bits(like))
            target = up_sums if part else sums
            _scale_and_add(at(x, start * depth), rows, weight, scales, columns, depth, pitch, scale_pitch, target)
        for row in range(rows):
            for n in range(0, columns, WIDE):
                value = load_wide(sums, n * _ROWS + row * WIDE, WIDE)
                if gated:
                    value = gate_values(value, load_wide(up_sums, n * _ROWS + row * WIDE, WIDE))
                store(out, (start + row) * width + first + n, value, columns - n)


def product(x: Tensor, weights: Sequence[Matrices], used: NDArray[np.int64], counts: NDArray[np.int64]) -> Tensor:
    """The next `counts[i]` rows of x times matrix `used[i]`, or with two weights their SwiGLU.

    The register tile reads whole groups of rows, so x and the result end with TILE_ROWS spare ones.
    """
    like, gated = weights[0][int(used[0])], len(weights) - 1
    expect_matrix("an expert's weight", like, None, x.shape[1])
    width, depth = like.shape
    values, scales = pointers(like)
    pitches = column_pitches(like)
    table, out = address_table(weights, used, counts), x.new_empty(x.shape[0], width)
    out.numpy()[-TILE_ROWS:] = 0
    if any(pitches):
        programs = len(table) * math.ceil(width / _COLUMNS)
        _column_major[programs](x, values, scales, torch.from_numpy(table), out, width, depth, gated, *pitches)
        return out
    many = counts > FEW_ROWS
    for expert, (start, count) in zip(used[many].tolist(), table[many, START:].tolist(), strict=True):
        rows = slice(start, start + count)
        out[rows] = project(
            x[rows], [matrices[expert] for matrices in weights], activation="swiglu" if gated else None
        )[0]
    table = table[~many]
    step = column_step(width * len(table))
    programs = len(table) * math.ceil(width / step)
    _row_major[programs](x, values, scales, torch.from_numpy(table), out, width, depth, gated, step)
    return out


@on_host
def grouped_project(x: Tensor, weights: Matrices, counts: Tensor) -> Tensor:
    sizes = counts.numpy().astype(np.int64)
    if sizes.min() < 0 or sizes.sum() != len(x):
        raise KernelError(f"counts must add up to the {len(x)} rows of x")
    if not len(x):
        return x.new_empty(0, weights[0].shape[0])
    used, spare = sizes.nonzero()[0], x.new_zeros(TILE_ROWS, x.shape[1], dtype=torch.float32)
    return product(torch.cat([fp32(x), spare]), [weights], used, sizes[used])[: len(x)].to(x.dtype)
