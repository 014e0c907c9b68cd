"""Routed SwiGLU experts for x [T, H] and stacks of [E, out, in], with nothing read back to the host.

Each (token, slot) pair is one row of two grouped products, the first with SwiGLU in its epilogue. A last kernel sums
each token's rows, so there are no atomics.

With a few tokens, every pair is its own tile. With more, a first kernel sorts the pairs by expert.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.gpu.groups import stack
from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.tiles import all_registers
from zoo.kernels.layout import ExpertWeights
from zoo.kernels.ops.grouped_project.gpu import product
from zoo.kernels.ops.swiglu.gpu import sigmoid
from zoo.kernels.quantized import parts

_BLOCK = 1024


@triton.jit(do_not_specialize=["pairs"])
def _sort(chosen: tl.tensor, order: tl.tensor, counts: tl.tensor, pairs: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One program owns one expert: it counts the pairs of the experts before it, then lists its own after them."""
    expert, first = tl.program_id(0), 0
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        first += tl.sum((tl.load(chosen + pair, pair < pairs, expert) < expert).to(tl.int32))
    end = first
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        is_routed_here = tl.load(chosen + pair, pair < pairs, -1) == expert
        tl.store(order + end + tl.cumsum(is_routed_here.to(tl.int32), 0) - 1, pair, is_routed_here)
        end += tl.sum(is_routed_here.to(tl.int32))
    tl.store(counts + expert, end - first)


@triton.jit
def _combine(
    results: tl.tensor, shares: tl.tensor, shared: tl.tensor,
    shared_gate: tl.tensor, residual: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, place, value = columns < WIDTH, token * WIDTH + columns, tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        value += tl.load(shares + pair) * tl.load(results + pair * WIDTH + columns, inside, 0.0).to(tl.float32)
    if shared is not None:
        value += sigmoid(tl.load(shared_gate + token).to(tl.float32)) * tl.load(shared + place, inside, 0.0).to(
            tl.float32
        )
    if residual is not None:
        value += tl.load(residual + place, inside, 0.0).to(tl.float32)
    tl.store(out + place, value, inside)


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
    gate, up, down = stack(weights.gate), stack(weights.up), stack(weights.down)
    if any(
        a is not None and b is not None and a.stride() != b.stride()
        for a, b in zip(parts(gate), parts(up), strict=True)
    ):
        raise KernelError("the triton kernels need gate and up to lie alike in memory")
    (tokens, width), count, chosen = x.shape, gate.shape[0], chosen.contiguous()
    if not tokens:
        return x.clone()
    order = counts = None
    if chosen.numel() > count:  # Below this, few pairs share an expert, so sorting would save few reads.
        order, counts = chosen.new_empty(chosen.numel()), chosen.new_empty(count)
        launch(_sort, (count,), chosen, order, counts, chosen.numel(), BLOCK=_BLOCK)
    hidden = product(x.contiguous(), gate, up, chosen, order, counts)
    results, out = product(hidden, down, None, chosen, order, counts), x.new_empty(tokens, width)
    extras = (None if extra is None else extra.contiguous() for extra in (shared, shared_gate, residual))
    launch(
        _combine, (tokens, triton.cdiv(width, _BLOCK)), results, shares.contiguous(), *extras, out,
        TOP_K=chosen.shape[1], WIDTH=width, BLOCK=_BLOCK, **all_registers(x),
    )  # fmt: skip
    return out
