"""Routed SwiGLU experts for x [T, H], reading each expert's weights where they lie.

(Token, slot) pairs are sorted by expert, and go through two grouped products, the first with SwiGLU in its epilogue.
One program of the last kernel sums one token's rows.
"""

import numpy as np
import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect
from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import (
    LANES,
    Pointer,
    fill,
    given,
    load,
    sigmoid,
    store,
)
from zoo.kernels.cpu.tape import on_host
from zoo.kernels.cpu.tile import TILE_ROWS
from zoo.kernels.layout import ExpertWeights
from zoo.kernels.ops.grouped_project.cpu import product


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
    rows = torch.from_numpy(np.concatenate([order // top_k, np.zeros(TILE_ROWS, np.int64)]))
    hidden = product(fp32(x).index_select(0, rows), [weights.gate, weights.up], used, counts[used])
    results = product(hidden, [weights.down], used, counts[used])
    expect("the experts' output", results, None, width)

    out = results.new_empty(tokens, width)
    extras = (None if extra is None else fp32(extra).contiguous() for extra in (shared, shared_gate, residual))
    _combine[tokens](results, torch.from_numpy(order.argsort()), shares.contiguous(), *extras, out, top_k, width)
    return out.to(x.dtype)
