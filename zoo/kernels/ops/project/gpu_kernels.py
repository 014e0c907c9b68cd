"""out_i = x @ weight_i.T + bias_i + scale_i (x @ A_i.T) @ B_i.T, then an activation and a residual.

x is [T, K], and the weights, which share a format, are [N_i, K]. With SwiGLU they are gate and up, and give one output.

One program of `_project` owns ROWS rows of x and COLUMNS rows of one weight (with SwiGLU, the same rows of both), and
streams them once. A single row is multiplied on the scalar units, which allows programs narrow enough to fill the card,
and may be RMS-normalised on the way. With SPLITS above 1, a program sums only its share of K and leaves that in
`partials`; `_sum_splits` adds the shares in a fixed order, so the result is the same at every run.
"""

import triton
import triton.language as tl

from zoo.kernels.gpu.product import FLOAT8_BLOCK, low_rank_term, multiply_row, multiply_rows
from zoo.kernels.ops.swiglu.gpu import gate_values, sigmoid

_ROW_BLOCKS_AT_ONCE = tl.constexpr(16)  # Their inputs stay in the L2 cache while the weights pass by.


@triton.jit
def _pick(options: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The element of a tuple at an index that is known only when the kernel runs."""
    picked = options[0]
    for i in tl.static_range(1, len(options)):
        picked = tl.where(index == i, options[i], picked)
    return picked


@triton.jit
def _locate(
    count: tl.tensor, WIDTHS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's output, and its rows and columns there."""
    row_blocks = tl.cdiv(count, ROWS)
    column_blocks = tl.num_programs(0) // row_blocks
    if ROWS <= 32:
        row_block, block = tl.program_id(0) % row_blocks, tl.program_id(0) // row_blocks
    else:
        row_block, block = tl.swizzle2d(0, tl.program_id(0), row_blocks, column_blocks, _ROW_BLOCKS_AT_ONCE)
    output = tl.zeros_like(block)
    for i in tl.static_range(len(WIDTHS) - 1):
        is_later = (output == i) & (block * COLUMNS >= WIDTHS[i])
        block -= tl.where(is_later, (WIDTHS[i] + COLUMNS - 1) // COLUMNS, 0)
        output += is_later.to(tl.int32)
    rows, columns = row_block * ROWS + tl.arange(0, ROWS), block * COLUMNS + tl.arange(0, COLUMNS)
    return output, rows.to(tl.int64), columns.to(tl.int64)


@triton.jit
def _add_terms(
    sums: tl.tensor, index: tl.tensor, rows: tl.tensor, live_rows: tl.tensor, columns: tl.tensor, live: tl.tensor,
    biases: tl.tensor, narrows: tl.tensor, factors: tl.tensor,
    RANKS: tl.constexpr, ALPHAS: tl.constexpr, MOST_RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add the bias and LoRA's term of weight `index`."""
    if biases is not None:
        sums += tl.load(_pick(biases, index) + columns, live, 0.0).to(tl.float32)[:, None]
    if narrows is not None:
        rank = _pick(RANKS, index)
        narrow, factor = _pick(narrows, index) + rows * rank, _pick(factors, index) + columns * rank
        sums += _pick(ALPHAS, index) * low_rank_term(narrow, live_rows, factor, live, rank, MOST_RANK)
    return sums


@triton.jit
def _finish(
    sums: tl.tensor, up_sums: tl.tensor, output: tl.tensor, rows: tl.tensor, columns: tl.tensor, count: tl.tensor,
    outs: tl.tensor, residual: tl.tensor, biases: tl.tensor, narrows: tl.tensor, factors: tl.tensor,
    WIDTHS: tl.constexpr, RANKS: tl.constexpr, ALPHAS: tl.constexpr, MOST_RANK: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    width = _pick(WIDTHS, output)
    live_rows, live = rows < count, columns < width
    sums = _add_terms(sums, output, rows, live_rows, columns, live, biases, narrows, factors, RANKS, ALPHAS, MOST_RANK)
    if ACTIVATION == "swiglu":
        up_sums = _add_terms(
            up_sums, output + 1, rows, live_rows, columns, live, biases, narrows, factors, RANKS, ALPHAS, MOST_RANK
        )
        sums = gate_values(sums, up_sums)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z), and the factor is 2 sqrt(2 / pi).
        sums *= sigmoid(1.5957691216057308 * sums * (1 + 0.044715 * sums * sums))
    places = rows[None, :] * width + columns[:, None]
    mask = live_rows[None, :] & live[:, None]
    if residual is not None:
        sums += tl.load(residual + places, mask, 0.0).to(tl.float32)
    tl.store(_pick(outs, output) + places, sums, mask)


@triton.jit
def _places_in_partials(split: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """`partials` is [splits, programs, 2, COLUMNS, ROWS], where the second of each pair is for the weight "up"."""
    first = (split * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * (2 * COLUMNS * ROWS)
    return first + tl.arange(0, COLUMNS)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]


@triton.jit(do_not_specialize=["count"])
def _project(
    x: tl.tensor, x_scales: tl.tensor, norm: tl.tensor, eps: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    partials: tl.tensor, count: tl.tensor,
    outs: tl.tensor, residual: tl.tensor, biases: tl.tensor, narrows: tl.tensor, factors: tl.tensor,
    WIDTHS: tl.constexpr, RANKS: tl.constexpr, ALPHAS: tl.constexpr, MOST_RANK: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, STRIDES: tl.constexpr, STEP: tl.constexpr, RUN: tl.constexpr,
    STAGES: tl.constexpr, OFFSET: tl.constexpr,
) -> None:  # fmt: skip
    output, rows, columns = _locate(count, WIDTHS, ROWS, COLUMNS)
    live = columns < _pick(WIDTHS, output)
    if ACTIVATION == "swiglu":
        picked, picked_scales = weights, scales
    else:
        picked, picked_scales = (_pick(weights, output),), None if scales is None else (_pick(scales, output),)
    if ROWS == 1:
        sums, up_sums = multiply_row(
            x, norm, eps, OFFSET, picked, picked_scales, columns, live, DEPTH, STRIDES, FORMAT, STEP, RUN, STAGES
        )
    else:
        SHARE: tl.constexpr = (DEPTH + SPLITS * STEP - 1) // (SPLITS * STEP) * STEP
        begin = 0 if SPLITS == 1 else tl.program_id(1) * SHARE
        end = DEPTH if SPLITS == 1 else tl.minimum(begin + SHARE, DEPTH)
        sums, up_sums = multiply_rows(
            x, x_scales, rows, rows < count, picked, picked_scales, columns, live, begin, end,
            DEPTH, STRIDES, FORMAT, STEP,
        )  # fmt: skip
    if SPLITS == 1:
        _finish(
            sums, up_sums, output, rows, columns, count, outs, residual, biases, narrows, factors,
            WIDTHS, RANKS, ALPHAS, MOST_RANK, ACTIVATION,
        )  # fmt: skip
    else:
        places = partials + _places_in_partials(tl.program_id(1), ROWS, COLUMNS)
        tl.store(places, sums)
        if ACTIVATION == "swiglu":
            tl.store(places + COLUMNS * ROWS, up_sums)


@triton.jit(do_not_specialize=["count"])
def _sum_splits(
    partials: tl.tensor, count: tl.tensor,
    outs: tl.tensor, residual: tl.tensor, biases: tl.tensor, narrows: tl.tensor, factors: tl.tensor,
    WIDTHS: tl.constexpr, RANKS: tl.constexpr, ALPHAS: tl.constexpr, MOST_RANK: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    output, rows, columns = _locate(count, WIDTHS, ROWS, COLUMNS)
    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    up_sums = tl.zeros_like(sums)
    for split in tl.static_range(SPLITS):
        places = partials + _places_in_partials(split, ROWS, COLUMNS)
        sums += tl.load(places)
        if ACTIVATION == "swiglu":
            up_sums += tl.load(places + COLUMNS * ROWS)
    _finish(
        sums, up_sums, output, rows, columns, count, outs, residual, biases, narrows, factors,
        WIDTHS, RANKS, ALPHAS, MOST_RANK, ACTIVATION,
    )  # fmt: skip


@triton.jit
def _round_to_float8(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, DEPTH: tl.constexpr, BLOCKS: tl.constexpr
) -> None:
    """One program owns BLOCKS blocks of 128 inputs in one row, and scales each so that its largest becomes 448."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    k = block[:, None] * FLOAT8_BLOCK + tl.arange(0, FLOAT8_BLOCK)[None, :]
    values = tl.load(x + row * DEPTH + k, k < DEPTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) * (1 / 448)
    tl.store(codes + row * DEPTH + k, tl.div_rn(values, scale[:, None]).to(codes.dtype.element_ty), k < DEPTH)
    tl.store(scales + row * tl.cdiv(DEPTH, FLOAT8_BLOCK) + block, scale, block * FLOAT8_BLOCK < DEPTH)
