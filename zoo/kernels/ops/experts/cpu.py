"""Routed SwiGLU experts for x [T, H], reading each expert's weights where they lie.

(Token, slot) pairs are sorted by expert, and go through two grouped products, the first with SwiGLU in its epilogue.
One program of the last kernel sums some columns of one token's rows. No step needs Python, so a tape replays them all.
"""

import math

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect
from zoo.kernels.cpu.groups import COUNT, ENTRY, MATRIX, MOST_ROWS, START, Groups
from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import (
    LANES,
    Pointer,
    at,
    fill,
    given,
    load,
    sigmoid,
    store,
)
from zoo.kernels.layout import ExpertWeights
from zoo.kernels.ops.grouped_project.cpu import product

_COLUMNS = 2048  # of one program of `_combine`


@kernel
def _sort_pairs(
    program: int, chosen: Pointer, ends: Pointer, table: Pointer, sources: Pointer, places: Pointer,
    pairs: int, top_k: int, experts: int, groups: int,
) -> None:  # fmt: skip
    """A counting sort. It fills the table of groups, the token of each sorted row, and the row of each pair."""
    for expert in range(experts):
        ends[expert] = 0
    for pair in range(pairs):
        ends[chosen[pair]] += 1
    start = group = 0
    for expert in range(experts):
        end, ends[expert] = start + ends[expert], start
        for row in range(start, end, MOST_ROWS):
            entry = at(table, group * ENTRY)
            entry[MATRIX], entry[START], entry[COUNT] = expert, row, min(MOST_ROWS, end - row)
            group += 1
        start = end
    for i in range(group * ENTRY, groups * ENTRY):
        table[i] = 0
    for pair in range(pairs):
        row = ends[chosen[pair]]
        sources[row], places[pair], ends[chosen[pair]] = pair // top_k, row, row + 1


@kernel
def _combine(
    program: int, results: Pointer, places: Pointer, shares: Pointer, shared: Pointer, shared_gate: Pointer,
    residual: Pointer, out: Pointer, top_k: int, width: int,
) -> None:  # fmt: skip
    token, block = divmod(program, (width + _COLUMNS - 1) // _COLUMNS)
    share = sigmoid(fill(shared_gate[token] if given(shared) else 0.0))
    for i in range(block * _COLUMNS, min(width, (block + 1) * _COLUMNS), LANES):
        left, value = width - i, fill(0.0)
        for pair in range(token * top_k, (token + 1) * top_k):
            value += shares[pair] * load(results, places[pair] * width + i, left)
        if given(shared):
            value += share * load(shared, token * width + i, left)
        if given(residual):
            value += load(residual, token * width + i, left)
        store(out, token * width + i, value, left)


def experts(
    x: Tensor,
    weights: ExpertWeights,
    shares: Tensor,
    chosen: Tensor,
    *,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
    residual: Tensor | None = None,
    round_for_bits: int = 0,
) -> Tensor:
    (tokens, width), top_k, ids = x.shape, chosen.shape[1], chosen.numpy().ravel()
    if not tokens:
        return x.clone()
    if not top_k or ids.min() < 0 or ids.max() >= len(weights.gate):
        raise KernelError(f"chosen must hold indices of the {len(weights.gate)} experts")
    count, pairs = len(weights.gate), len(ids)
    groups = Groups(chosen.new_empty(min(count, pairs) + pairs // MOST_ROWS, ENTRY, dtype=torch.int64), tokens)
    ends, sources, places = (groups.table.new_empty(size) for size in (count, pairs, pairs))
    _sort_pairs[1](chosen.contiguous(), ends, groups.table, sources, places, pairs, top_k, count, len(groups.table))
    hidden = product(x, [weights.gate, weights.up], groups, round_for_bits, sources)
    results = product(hidden, [weights.down], groups, round_for_bits)
    expect("the experts' output", results, None, width)

    out = results.new_empty(tokens, width)
    shared, residual = (None if extra is None else extra.to(out.dtype).contiguous() for extra in (shared, residual))
    gates = None if shared_gate is None else fp32(shared_gate).contiguous()
    _combine[tokens * math.ceil(width / _COLUMNS)](
        results, places, shares.contiguous(), shared, gates, residual, out, top_k, width
    )
    return out.to(x.dtype)
