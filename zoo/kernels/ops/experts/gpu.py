"""Routed SwiGLU experts for x [T, H] and stacks of [E, out, in], with nothing read back to the host.

Each (token, slot) pair is one row of two grouped products, the first with SwiGLU in its epilogue. A last kernel sums
each token's rows, so there are no atomics. One program of a product owns ROWS pairs of one expert and COLUMNS outputs.

With a few tokens, every pair is its own tile. With more, a first kernel sorts the pairs by expert; the grid is sized
for the worst case, and each program finds its expert from the counts, or finds that it has none.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.matrix import layout, load_tile, pointers
from zoo.kernels.gpu.tiles import MIN_DOT, padded, scalar_dots
from zoo.kernels.layout import ExpertWeights
from zoo.kernels.ops.project.gpu import accumulate
from zoo.kernels.ops.swiglu.gpu import gate_values, sigmoid
from zoo.kernels.quantized import Matrix, Quantized, parts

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
        own = tl.load(chosen + pair, pair < pairs, -1) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32), 0) - 1, pair, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, end - first)


@triton.jit
def _multiply(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, up_weight: tl.tensor, up_scales: tl.tensor, out: tl.tensor,
    chosen: tl.tensor, order: tl.tensor, counts: tl.tensor,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr, SCALE_STRIDE: tl.constexpr, FORMAT: tl.constexpr, STRIDES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, EXPERT_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, columns = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    if ROWS == 1:
        expert, pair = tl.load(chosen + tile), tile + tl.zeros((1,), tl.int64)
        live = pair >= 0
    else:
        experts = tl.arange(0, EXPERT_BLOCK)
        sizes = tl.load(counts + experts, experts < EXPERTS, 0)
        tiles = (sizes + ROWS - 1) // ROWS
        before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(before.to(tl.int32))
        if expert >= EXPERTS:
            return
        row = (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        live = row < tl.load(counts + expert)
        pair = tl.load(order + tl.sum(tl.where(before, sizes, 0)) + row, live, 0).to(tl.int64)

    inputs = x + (pair // PAIRS_PER_ROW)[:, None] * DEPTH
    weight += expert.to(tl.int64) * EXPERT_STRIDE
    if up_weight is not None:
        up_weight += expert.to(tl.int64) * EXPERT_STRIDE
    if scales is not None:
        scales += expert.to(tl.int64) * SCALE_STRIDE
    if up_scales is not None:
        up_scales += expert.to(tl.int64) * SCALE_STRIDE
    sums = tl.zeros((COLUMNS, STEP), tl.float32) if ROWS == 1 else tl.zeros((ROWS, COLUMNS), tl.float32)
    up = tl.zeros_like(sums)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        values = tl.load(inputs + k, live[:, None] & (k < DEPTH), 0.0)
        gates = load_tile(weight, scales, columns, start, columns < WIDTH, DEPTH, STRIDES, FORMAT, STEP)
        sums = accumulate(values, gates, sums, ROWS)
        if up_weight is not None:
            ups = load_tile(up_weight, up_scales, columns, start, columns < WIDTH, DEPTH, STRIDES, FORMAT, STEP)
            up = accumulate(values, ups, up, ROWS)
    if ROWS == 1:
        result, up_result = tl.sum(sums, 1)[None, :], tl.sum(up, 1)[None, :]
    else:
        result, up_result = sums, up
    if up_weight is not None:
        result = gate_values(result, up_result)
    tl.store(out + pair[:, None] * WIDTH + columns[None, :], result, live[:, None] & (columns[None, :] < WIDTH))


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


def _product(
    x: Tensor, weight: Matrix, up: Matrix | None, chosen: Tensor, order: Tensor | None, counts: Tensor | None
) -> Tensor:
    (experts, width, depth), pairs, (values, scales) = weight.shape, chosen.numel(), parts(weight)
    if isinstance(weight, Quantized) and weight.format == "int4" and values.stride(2) != 1:
        raise KernelError("the rows of int4 weights must be contiguous")
    if order is None:  # Sixteen sums a thread, in runs along whichever axis is dense.
        rows, tiles, step = 1, pairs, min(512 if values.stride(2) == 1 else 64, padded(depth))
        columns = 2048 // step
    else:  # Rows to suit an expert's average share. Three stages of these tiles take at most 60 kB.
        rows = MIN_DOT if scalar_dots(x) or pairs <= MIN_DOT * experts else 64
        tiles, columns, step = (
            pairs // rows + min(experts, pairs),
            64,
            16 if scalar_dots(x) else 32 if rows == 64 else 64,
        )
    out = x.new_empty(pairs, width)
    launch(
        _multiply, (tiles * triton.cdiv(width, columns),),
        x, *pointers(values, scales), *((None, None) if up is None else pointers(*parts(up))),
        out, chosen, order, counts,
        EXPERTS=experts, WIDTH=width, DEPTH=depth, PAIRS_PER_ROW=pairs // x.shape[0],
        EXPERT_STRIDE=values.stride(0), SCALE_STRIDE=0 if scales is None else scales.stride(0),
        **layout(values, scales),
        ROWS=rows, COLUMNS=columns, STEP=step, EXPERT_BLOCK=triton.next_power_of_2(experts), num_warps=4, num_stages=3,
    )  # fmt: skip
    return out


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
    gate, up, down = weights.gate, weights.up, weights.down
    if not (isinstance(gate, Matrix) and isinstance(up, Matrix) and isinstance(down, Matrix)):
        raise KernelError("the triton kernels take stacked experts; load the model with device= set")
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
    hidden = _product(x.contiguous(), gate, up, chosen, order, counts)
    results, out = _product(hidden, down, None, chosen, order, counts), x.new_empty(tokens, width)
    extras = (None if extra is None else extra.contiguous() for extra in (shared, shared_gate, residual))
    launch(
        _combine, (tokens, triton.cdiv(width, _BLOCK)), results, shares.contiguous(), *extras, out,
        TOP_K=chosen.shape[1], WIDTH=width, BLOCK=_BLOCK, num_warps=8,
    )  # fmt: skip
    return out
