"""The inner loops of every product with a weight [N, K]: some of its rows, which are a program's COLUMNS, times inputs.

`weights` is a tuple of one pointer, or of two for gate and up, and `scales` is a tuple like it, or None. The loops
return two sums, of which the second is unused for one weight. The weight is the left operand, so the sums are
[COLUMNS, ROWS]: each warp then widens different weights, and the few rows of a decode step are the narrow side.
"""

import triton
import triton.language as tl

from zoo.kernels.gpu.matrix import load_tile, load_values, scale_runs

FLOAT8_BLOCK = tl.constexpr(128)  # The inputs that share a scale when they are rounded, as FP8's weights do.


@triton.jit
def _add_runs(
    sums: tl.tensor, inputs: tl.tensor,
    weights: tl.tensor, scales: tl.tensor, WHICH: tl.constexpr, columns: tl.tensor, start: tl.tensor, live: tl.tensor,
    DEPTH: tl.constexpr, STRIDES: tl.constexpr, FORMAT: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sum the products of each run of weights that one thread has loaded together, and scale only that sum."""
    SHAPE: tl.constexpr = (sums.shape[0], sums.shape[1], STEP // sums.shape[1])
    if FORMAT is None:
        tile = load_values(weights[WHICH], columns, start, live, DEPTH, STRIDES, STEP)
        runs = tl.sum(tl.reshape(tile.to(tl.float32) * inputs, SHAPE), 2)
    else:
        codes, factors = FORMAT(weights[WHICH], scales[WHICH], columns, start, live, DEPTH, STRIDES, STEP, tl.float32)
        runs = scale_runs(tl.sum(tl.reshape(codes * inputs, SHAPE), 2), factors)
    return sums + runs


@triton.jit
def accumulate_row(
    sums: tl.tensor, up_sums: tl.tensor, x: tl.tensor, factor: tl.tensor, norm: tl.tensor, OFFSET: tl.constexpr,
    weights: tl.tensor, scales: tl.tensor, columns: tl.tensor, live: tl.tensor,
    DEPTH: tl.constexpr, STRIDES: tl.constexpr, FORMAT: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Add the products with the one row at `x` to partial sums [COLUMNS, runs], on the scalar units.

    The row is multiplied by `factor` and by `norm` + OFFSET, unless they are None. Also returns its partial sums of
    squares, which are of use with `norm`.
    """
    squares = tl.zeros((1, STEP), tl.float32)
    for start in tl.range(0, DEPTH, STEP, num_stages=STAGES if DEPTH > STEP else 1):
        k = start + tl.arange(0, STEP)[None, :]
        inputs = tl.load(x + k, k < DEPTH, 0.0).to(tl.float32)
        if norm is not None:
            squares += inputs * inputs
            inputs *= tl.load(norm + k, k < DEPTH, 0.0).to(tl.float32) + OFFSET
        if factor is not None:
            inputs *= factor
        sums = _add_runs(sums, inputs, weights, scales, 0, columns, start, live, DEPTH, STRIDES, FORMAT, STEP)
        if len(weights) == 2:
            up_sums = _add_runs(up_sums, inputs, weights, scales, 1, columns, start, live, DEPTH, STRIDES, FORMAT, STEP)
    return sums, up_sums, squares


@triton.jit
def multiply_row(
    x: tl.tensor, norm: tl.tensor, eps: tl.tensor, OFFSET: tl.constexpr,
    weights: tl.tensor, scales: tl.tensor, columns: tl.tensor, live: tl.tensor,
    DEPTH: tl.constexpr, STRIDES: tl.constexpr, FORMAT: tl.constexpr, STEP: tl.constexpr, RUN: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The products with one row, [COLUMNS, 1]. With the weight of a `norm`, the row is RMS-normalised."""
    zeros = tl.zeros((columns.shape[0], STEP // RUN), tl.float32)
    sums, up_sums, squares = accumulate_row(
        zeros, zeros, x, None, norm, OFFSET, weights, scales, columns, live, DEPTH, STRIDES, FORMAT, STEP, STAGES
    )
    inverse_rms = 1.0 if norm is None else tl.rsqrt(tl.sum(squares) / DEPTH + eps)
    return tl.sum(sums, 1)[:, None] * inverse_rms, tl.sum(up_sums, 1)[:, None] * inverse_rms


@triton.jit
def _add_product(
    sums: tl.tensor, inputs: tl.tensor, input_scales: tl.tensor,
    weights: tl.tensor, scales: tl.tensor, WHICH: tl.constexpr, columns: tl.tensor, start: tl.tensor, live: tl.tensor,
    DEPTH: tl.constexpr, STRIDES: tl.constexpr, FORMAT: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if input_scales is None:
        its_scales = None if scales is None else scales[WHICH]
        tile = load_tile(weights[WHICH], its_scales, columns, start, live, DEPTH, STRIDES, FORMAT, STEP, inputs.dtype)
        sums = tl.dot(tile, inputs, sums, input_precision="ieee")
    else:  # Both sides are float8, and a step is one block of their scales.
        codes = load_values(weights[WHICH], columns, start, live, DEPTH, STRIDES, STEP)
        blocks = columns // FLOAT8_BLOCK * STRIDES[2] + start // FLOAT8_BLOCK * STRIDES[3]
        weight_scales = tl.load(scales[WHICH] + blocks, live, 0.0).to(tl.float32)
        sums += tl.dot(codes, inputs, input_precision="ieee") * weight_scales[:, None] * input_scales[None, :]
    return sums


@triton.jit
def multiply_rows(
    x: tl.tensor, x_scales: tl.tensor, rows: tl.tensor, live_rows: tl.tensor,
    weights: tl.tensor, scales: tl.tensor, columns: tl.tensor, live: tl.tensor, begin: tl.tensor, end: tl.tensor,
    DEPTH: tl.constexpr, STRIDES: tl.constexpr, FORMAT: tl.constexpr, STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The products with these `rows` of x [T, K] over K from `begin` to `end`, on the matrix units.

    `x_scales` is None, or [T, K / 128] for inputs that were rounded to float8.
    """
    sums = tl.zeros((columns.shape[0], rows.shape[0]), tl.float32)
    up_sums = tl.zeros_like(sums)
    for start in range(begin, end, STEP):
        start = tl.multiple_of(start, STEP)
        inputs = tl.trans(load_values(x, rows, start, live_rows, DEPTH, (DEPTH, 1), STEP))
        if x_scales is None:
            factors: tl.constexpr = None
        else:
            factors = tl.load(x_scales + rows * ((DEPTH + STEP - 1) // STEP) + start // STEP, live_rows, 0.0)
        sums = _add_product(
            sums, inputs, factors, weights, scales, 0, columns, start, live, DEPTH, STRIDES, FORMAT, STEP
        )
        if len(weights) == 2:
            up_sums = _add_product(
                up_sums, inputs, factors, weights, scales, 1, columns, start, live, DEPTH, STRIDES, FORMAT, STEP
            )
    return sums, up_sums


@triton.jit
def low_rank_term(
    narrow: tl.tensor, live_rows: tl.tensor, factor: tl.tensor, live: tl.tensor, rank: tl.tensor, MOST: tl.constexpr
) -> tl.tensor:
    """LoRA's B times A x, [COLUMNS, ROWS]. `narrow` points at each row's A x, and `factor` at the rows of B."""
    sums = tl.zeros((factor.shape[0], narrow.shape[0]), tl.float32)
    for first in range(0, MOST, 16):
        r = first + tl.arange(0, 16)[None, :]
        inputs = tl.load(narrow[:, None] + r, live_rows[:, None] & (r < rank), 0.0)
        tile = tl.load(factor[:, None] + r, live[:, None] & (r < rank), 0.0)
        if narrow.shape[0] == 1:
            sums += tl.sum(tile.to(tl.float32) * inputs.to(tl.float32), 1)[:, None]
        else:
            sums = tl.dot(tile.to(inputs.dtype), tl.trans(inputs), sums, input_precision="ieee")
    return sums
