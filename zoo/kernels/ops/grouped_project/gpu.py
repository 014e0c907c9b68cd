"""Consecutive groups of rows of x [P, K], each times its own matrix of a stack [E, N, K].

One program owns ROWS rows of one group and COLUMNS outputs. The grid is sized for the worst case, and each program
finds its group from the counts, or finds that it has none, so nothing is read back to the host.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.gpu.groups import find_rows, stack
from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.matrix import layout, load_tile, pointers, weights_per_value
from zoo.kernels.gpu.tiles import MIN_DOT, padded, scalar_dots, streaming_tile
from zoo.kernels.layout import Matrices
from zoo.kernels.ops.project.gpu import accumulate
from zoo.kernels.ops.swiglu.gpu import gate_values
from zoo.kernels.quantized import Matrix, parts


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
        expert, row, live = find_rows(counts, tile, EXPERTS, EXPERT_BLOCK, ROWS)
        if expert >= EXPERTS:
            return
        pair = (row if order is None else tl.load(order + row, live, 0)).to(tl.int64)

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


def product(
    x: Tensor, weight: Matrix, up: Matrix | None, chosen: Tensor | None, order: Tensor | None, counts: Tensor | None
) -> Tensor:
    """With `up`, the SwiGLU of two. With `chosen`, the rows are its pairs: in this `order`, or each its own tile."""
    (experts, width, depth), (values, scales) = weight.shape, parts(weight)
    pairs = x.shape[0] if chosen is None else chosen.numel()
    if weights_per_value(weight) > 1 and values.stride(2) != 1:
        raise KernelError("the rows of packed weights, such as int4, must be contiguous")
    warps = 4
    if counts is None and values.stride(2) == 1:
        rows, tiles = 1, pairs
        columns, step, warps = streaming_tile(x.device, pairs * width, depth, weights_per_value(weight))
    elif counts is None:  # Transposed, so the runs go along the outputs.
        rows, tiles, columns, step = 1, pairs, 16, min(128, padded(depth))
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
        x, *pointers(weight), *((None, None) if up is None else pointers(up)),
        out, chosen, order, counts,
        EXPERTS=experts, WIDTH=width, DEPTH=depth, PAIRS_PER_ROW=pairs // x.shape[0],
        EXPERT_STRIDE=values.stride(0), SCALE_STRIDE=0 if scales is None else scales.stride(0),
        **layout(weight),
        ROWS=rows, COLUMNS=columns, STEP=step, EXPERT_BLOCK=triton.next_power_of_2(experts),
        num_warps=warps, num_stages=3,
    )  # fmt: skip
    return out


def grouped_project(x: Tensor, weights: Matrices, counts: Tensor) -> Tensor:
    if not x.shape[0]:
        return x.new_empty(0, stack(weights).shape[1])
    return product(x.contiguous(), stack(weights), None, None, None, counts.contiguous())
