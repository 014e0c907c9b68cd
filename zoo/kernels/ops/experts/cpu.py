"""Routed SwiGLU experts for x [T, H], reading each expert's weights where they lie.

(Token, slot) pairs are sorted by expert, and each of the two products is one launch over a table with the addresses
and the rows of the experts in use. One program owns a block of one expert's output columns.

- Weights of [out, in] take the projection's dot products. An expert with many rows takes its register tile instead.
- Weights of [in, out] have the outputs along the vector lanes: a row of them is scaled by one input and added.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect, expect_no_gradient
from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import (
    LANES,
    WIDE,
    Pointer,
    at,
    fill,
    fill_wide,
    given,
    inline,
    load,
    load_wide,
    pointer_to,
    prefetch,
    scratch,
    sigmoid,
    store,
)
from zoo.kernels.cpu.tape import on_host
from zoo.kernels.cpu.tile import TILE_ROWS, multiply
from zoo.kernels.layout import ExpertWeights
from zoo.kernels.ops.project.cpu import FEW_ROWS, column_step, few_rows, project
from zoo.kernels.ops.swiglu.cpu import gate_values

# The block that one program takes at a time from weights of [in, out].
_ROWS, _COLUMNS, _DEPTH = 8 * TILE_ROWS, 512, 32
_SUMS, _PANELS = _ROWS * _COLUMNS, _DEPTH * _COLUMNS

Matrices = Tensor | Sequence[Tensor]


@kernel
def _row_major(
    program: int, x: Pointer, like: Pointer, table: Pointer, out: Pointer,
    width: int, depth: int, gated: int, step: int,
) -> None:  # fmt: skip
    entry, block = divmod(program, (width + step - 1) // step)
    weight, up, start, rows = table[4 * entry], table[4 * entry + 1], table[4 * entry + 2], table[4 * entry + 3]
    nothing = pointer_to(0, x)
    few_rows(
        at(x, start * depth), pointer_to(weight, like), pointer_to(up, like), nothing, nothing, at(out, start * width),
        rows, width, depth, gated, block * step, step,
    )  # fmt: skip


@inline
def _scale_and_add(x: Pointer, rows: int, weight: Pointer, columns: int, depth: int, pitch: int, sums: Pointer) -> None:
    """sums[n // WIDE, row, n % WIDE] = the sum over k of x[row, k] * weight[k * pitch + n]."""
    if rows == 1:
        for n in range(0, columns, WIDE):
            store(sums, n * _ROWS, fill_wide(0.0), WIDE)
        for k in range(depth):
            for n in range(0, columns, WIDE):
                for line in range(0, WIDE, 32):
                    prefetch(weight, (k + 4) * pitch + n + line)
                store(
                    sums,
                    n * _ROWS,
                    load_wide(sums, n * _ROWS, WIDE) + x[k] * load_wide(weight, k * pitch + n, columns - n),
                    WIDE,
                )
        return
    panels = scratch(_PANELS)
    for k in range(0, depth, _DEPTH):
        span = min(_DEPTH, depth - k)
        for i in range(span):
            for n in range(0, columns, WIDE):
                for line in range(0, WIDE, 32):
                    prefetch(weight, (k + i + 4) * pitch + n + line)
                store(panels, n * _DEPTH + i * WIDE, load_wide(weight, (k + i) * pitch + n, columns - n), WIDE)
        for n in range(0, columns, WIDE):
            for row in range(0, rows, TILE_ROWS):
                multiply(
                    at(x, row * depth + k),
                    depth,
                    1,
                    at(panels, n * _DEPTH),
                    span,
                    at(sums, n * _ROWS + row * WIDE),
                    k > 0,
                )


@kernel
def _column_major(
    program: int, x: Pointer, like: Pointer, table: Pointer, out: Pointer,
    width: int, depth: int, gated: int, pitch: int,
) -> None:  # fmt: skip
    entry, block = divmod(program, (width + _COLUMNS - 1) // _COLUMNS)
    first, end = block * _COLUMNS, table[4 * entry + 2] + table[4 * entry + 3]
    columns, sums, up_sums = min(_COLUMNS, width - first), scratch(_SUMS), scratch(_SUMS)
    for start in range(table[4 * entry + 2], end, _ROWS):
        rows = min(_ROWS, end - start)
        for part in range(1 + gated):
            weight = at(pointer_to(table[4 * entry + part], like), first)
            _scale_and_add(at(x, start * depth), rows, weight, columns, depth, pitch, up_sums if part else sums)
        for row in range(rows):
            for n in range(0, columns, WIDE):
                value = load_wide(sums, n * _ROWS + row * WIDE, WIDE)
                if gated:
                    value = gate_values(value, load_wide(up_sums, n * _ROWS + row * WIDE, WIDE))
                store(out, (start + row) * width + first + n, value, columns - n)


@kernel
def _combine(
    token: int, results: Pointer, places: Pointer, shares: Pointer, shared: Pointer, shared_gate: Pointer,
    residual: Pointer, out: Pointer, top_k: int, width: int,
) -> None:  # fmt: skip
    share = sigmoid(fill(shared_gate[token] if given(shared) else 0.0))
    for i in range(0, width, LANES):
        left, value = width - i, fill(0.0)
        for pair in range(token * top_k, (token + 1) * top_k):
            value += shares[pair] * load(results, places[pair] * width + i, left)
        if given(shared):
            value += share * load(shared, token * width + i, left)
        if given(residual):
            value += load(residual, token * width + i, left)
        store(out, token * width + i, value, left)


def _addresses(matrices: Matrices, used: NDArray[np.int64], like: Tensor) -> NDArray[np.int64] | list[int]:
    """Where these experts' matrices begin. Each must lie in memory as `like` does."""
    stacked = isinstance(matrices, Tensor)
    looked_at = [matrices[0]] if stacked else [matrices[expert] for expert in used.tolist()]
    for matrix in looked_at:
        if (matrix.shape, matrix.stride(), matrix.dtype, matrix.is_cpu) != (
            like.shape,
            like.stride(),
            like.dtype,
            True,
        ):
            raise KernelError("the cpu kernels need all experts on the CPU, with one shape, dtype and layout")
    expect_no_gradient("experts", looked_at)
    if isinstance(matrices, Tensor):
        return matrices.data_ptr() + used * (matrices.stride(0) * matrices.element_size())
    return [matrix.data_ptr() for matrix in looked_at]


def _multiply(x: Tensor, parts: Sequence[Matrices], used: NDArray[np.int64], counts: NDArray[np.int64]) -> Tensor:
    """The next `counts[i]` rows of x times the matrix of expert `used[i]`, or with two parts their SwiGLU."""
    like, gated = parts[0][int(used[0])], len(parts) - 1
    expect("an expert's weight", like, None, x.shape[1])
    width, depth = like.shape
    table = np.empty((len(used), 4), np.int64)
    table[:, 0], table[:, 1] = _addresses(parts[0], used, like), _addresses(parts[-1], used, like) if gated else 0
    table[:, 2], table[:, 3] = counts.cumsum() - counts, counts
    out = x.new_empty(x.shape[0], width)
    out.numpy()[-TILE_ROWS:] = 0
    if like.is_contiguous():
        many = counts > FEW_ROWS
        for expert, (start, count) in zip(used[many].tolist(), table[many, 2:].tolist(), strict=True):
            rows, matrices = slice(start, start + count), [part[expert] for part in parts]
            out[rows] = project(x[rows], matrices, activation="swiglu" if gated else None)[0]
        table = table[~many]
        step = column_step(width * len(table))
        _row_major[len(table) * math.ceil(width / step)](
            x, like, torch.from_numpy(table), out, width, depth, gated, step
        )
    elif like.stride(0) == 1:
        programs = len(table) * math.ceil(width / _COLUMNS)
        _column_major[programs](x, like, torch.from_numpy(table), out, width, depth, gated, like.stride(1))
    else:
        raise KernelError("the cpu kernels need each expert's matrix contiguous, or transposed with adjacent outputs")
    return out


@on_host
def experts(
    x: Tensor,
    weights: ExpertWeights,
    shares: Tensor,
    chosen: Tensor,
    *,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    (tokens, width), top_k, ids = x.shape, chosen.shape[1], chosen.numpy().ravel()
    if not tokens:
        return x.clone()
    if not top_k or ids.min() < 0 or ids.max() >= len(weights.gate):
        raise KernelError(f"chosen must hold indices of the {len(weights.gate)} experts")
    order, counts = ids.argsort(kind="stable"), np.bincount(ids)
    used = counts.nonzero()[0]
    # The register tile reads whole groups of rows, so a group of spare ones follows the last.
    rows = torch.from_numpy(np.concatenate([order // top_k, np.zeros(TILE_ROWS, np.int64)]))
    hidden = _multiply(fp32(x).index_select(0, rows), [weights.gate, weights.up], used, counts[used])
    results = _multiply(hidden, [weights.down], used, counts[used])
    expect("the experts' output", results, None, width)

    out = results.new_empty(tokens, width)
    extras = (None if extra is None else fp32(extra).contiguous() for extra in (shared, shared_gate, residual))
    _combine[tokens](results, torch.from_numpy(order.argsort()), shares.contiguous(), *extras, out, top_k, width)
    return out.to(x.dtype)
