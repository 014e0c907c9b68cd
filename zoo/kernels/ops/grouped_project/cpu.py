"""Consecutive groups of rows of x [P, K], each times its own matrix [N, K], which is read where it lies.

One launch runs over tables of the groups and of the matrices' addresses. One program owns a block of one group's
output columns.

- Weights of [out, in] take the projection's kernels.
- Weights of [in, out] have the outputs along the vector lanes: a row of them is scaled by one input and added.
"""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect_matrix
from zoo.kernels.cpu.groups import ADDRESSES, COUNT, ENTRY, MATRIX, START, Groups, address_table, column_pitches
from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.matrix import block_column_bits, is_quantized, pointers
from zoo.kernels.cpu.product import Inputs
from zoo.kernels.cpu.recording import on_host
from zoo.kernels.cpu.simd import (
    WIDE,
    Floats,
    Pointer,
    at,
    fill_wide,
    gate_values,
    inline,
    load_wide,
    pointer_to,
    prefetch,
    scalar,
    scratch,
    store,
)
from zoo.kernels.cpu.tile import TILE_ROWS, multiply
from zoo.kernels.layout import Matrices

# The block that one program takes at a time from weights of [in, out].
_ROWS, _COLUMNS, _DEPTH = 8 * TILE_ROWS, 512, 32
_SUMS, _PANELS = _ROWS * _COLUMNS, _DEPTH * _COLUMNS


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
    program: int, x: Pointer, like: Pointer, scales_like: Pointer, addresses: Pointer, table: Pointer,
    out: Pointer, width: int, depth: int, gated: int, pitch: int, scale_pitch: int,
) -> None:  # fmt: skip
    index, block = divmod(program, (width + _COLUMNS - 1) // _COLUMNS)
    entry, first = at(table, index * ENTRY), block * _COLUMNS
    end, columns = entry[START] + entry[COUNT], min(_COLUMNS, width - first)
    found, sums, up_sums = at(addresses, entry[MATRIX] * ADDRESSES), scratch(_SUMS), scratch(_SUMS)
    for start in range(entry[START], end, _ROWS):
        rows = min(_ROWS, end - start)
        for part in range(1 + gated):
            weight = at(pointer_to(found[2 * part], like), first)
            scales = at(pointer_to(found[2 * part + 1], scales_like), first >> block_column_bits(like))
            target = up_sums if part else sums
            _scale_and_add(at(x, start * depth), rows, weight, scales, columns, depth, pitch, scale_pitch, target)
        for row in range(rows):
            for n in range(0, columns, WIDE):
                value = load_wide(sums, n * _ROWS + row * WIDE, WIDE)
                if gated:
                    value = gate_values(value, load_wide(up_sums, n * _ROWS + row * WIDE, WIDE))
                store(out, (start + row) * width + first + n, value, columns - n)


def product(
    x: Tensor, weights: Sequence[Matrices], groups: Groups, round_for_bits: int, sources: Tensor | None = None
) -> Tensor:
    """Each group's rows times its matrix, or with two weights their SwiGLU. `sources` lists the rows, if not all."""
    like, addresses = weights[0][0], address_table(weights)
    expect_matrix("an expert's weight", like, None, x.shape[1])
    if not any(pitches := column_pitches(like)):
        inputs = Inputs(x, round_for_bits, groups, sources)
        return inputs.times([matrices[0] for matrices in weights], addresses)
    rows, (width, depth) = fp32(x if sources is None else x.index_select(0, sources)), like.shape
    out = rows.new_empty(len(rows), width)
    _column_major[len(groups.table) * math.ceil(width / _COLUMNS)](
        F.pad(rows, (0, 0, 0, TILE_ROWS)).contiguous(),  # The register tile reads whole groups of rows.
        *pointers(like), addresses, groups.table, out, width, depth, len(weights) - 1, *pitches,
    )  # fmt: skip
    return out


@on_host
def grouped_project(x: Tensor, weights: Matrices, counts: Tensor, round_for_bits: int = 0) -> Tensor:
    sizes = counts.tolist()
    if min(sizes) < 0 or sum(sizes) != len(x):
        raise KernelError(f"counts must add up to the {len(x)} rows of x")
    if not len(x):
        return x.new_empty(0, weights[0].shape[0])
    return product(x, [weights], Groups.of(sizes), round_for_bits).to(x.dtype)
