"""out_i = x @ weight_i.T + bias_i, then SwiGLU or a residual, for x of [T, K] and weights of [N_i, K].

Up to 16 rows are bound by reading the weights, and take one launch for up to four of them. One program owns COLUMNS
rows of one weight (when gated, the same rows of both) and streams them once. A single row multiplies on the scalar
units, which allows narrow programs and so enough of them to fill the card; more rows use the matrix units.
Above 16 rows the product is an ordinary large GEMM, and goes to the vendor's library, unless the weights are
quantised: then the same kernel runs with larger tiles, and ROWS rows of x to a program.
"""

import itertools
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.matrix import layout, load_tile, pointers, weights_per_value
from zoo.kernels.gpu.tiles import MIN_DOT, all_registers, padded, scalar_dots, streaming_tile
from zoo.kernels.ops.project import reference
from zoo.kernels.ops.swiglu.gpu import gate_values, swiglu
from zoo.kernels.quantized import Matrix, contiguous, storage

_FEW_ROWS = MIN_DOT
_MAX_WEIGHTS = 4


@triton.jit
def accumulate(x: tl.tensor, w: tl.tensor, sums: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    if ROWS == 1:
        sums += w.to(tl.float32) * x.to(tl.float32)  # Summed along K once, after the loop.
    else:
        sums = tl.dot(x, tl.trans(w.to(x.dtype)), sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["count"])
def _project(
    x: tl.tensor, residual: tl.tensor, count: tl.tensor,
    out0: tl.tensor, out1: tl.tensor, out2: tl.tensor, out3: tl.tensor,
    w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor,
    s0: tl.tensor, s1: tl.tensor, s2: tl.tensor, s3: tl.tensor,
    b0: tl.tensor, b1: tl.tensor, b2: tl.tensor, b3: tl.tensor,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, N3: tl.constexpr, DEPTH: tl.constexpr,
    FORMAT: tl.constexpr, STRIDES: tl.constexpr,
    GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    # Find this program's weight and output.
    block = tl.program_id(0)
    end0 = (N0 + COLUMNS - 1) // COLUMNS
    end1 = end0 + (N1 + COLUMNS - 1) // COLUMNS
    end2 = end1 + (N2 + COLUMNS - 1) // COLUMNS
    in0, in1, in2 = block < end0, block < end1, block < end2
    weight = tl.where(in0, w0, tl.where(in1, w1, tl.where(in2, w2, w3)))
    width = tl.where(in0, N0, tl.where(in1, N1, tl.where(in2, N2, N3)))
    out = tl.where(in0, out0, tl.where(in1, out1, tl.where(in2, out2, out3)))
    block -= tl.where(in0, 0, tl.where(in1, end0, tl.where(in2, end1, end2)))
    scales = None if s0 is None else tl.where(in0, s0, tl.where(in1, s1, tl.where(in2, s2, s3)))

    rows, columns = tl.arange(0, ROWS)[:, None], block * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.program_id(1).to(tl.int64) * ROWS
    n, live, left = columns.to(tl.int64), columns < width, count - tl.program_id(1) * ROWS
    x += first * DEPTH
    sums = tl.zeros((COLUMNS, STEP), tl.float32) if ROWS == 1 else tl.zeros((ROWS, COLUMNS), tl.float32)
    up = tl.zeros_like(sums)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        inputs = tl.load(x + rows * DEPTH + k, (rows < left) & (k < DEPTH), 0.0)
        sums = accumulate(inputs, load_tile(weight, scales, n, start, live, DEPTH, STRIDES, FORMAT, STEP), sums, ROWS)
        if GATED:
            up = accumulate(inputs, load_tile(w1, s1, n, start, live, DEPTH, STRIDES, FORMAT, STEP), up, ROWS)
    if ROWS == 1:
        result, up_result = tl.sum(sums, 1)[None, :], tl.sum(up, 1)[None, :]
    else:
        result, up_result = sums, up

    if b0 is not None:
        bias = tl.where(in0, b0, tl.where(in1, b1, tl.where(in2, b2, b3)))
        result += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)[None, :]
        if GATED:
            up_result += tl.load(b1 + columns, columns < width, 0.0).to(tl.float32)[None, :]
    if GATED:
        result = gate_values(result, up_result)
    places = (first + rows) * width + columns[None, :]
    stored = (rows < left) & live[None, :]
    if residual is not None:
        result += tl.load(residual + places, stored, 0.0).to(tl.float32)
    tl.store(out + places, result, stored)


def _launch(
    x: Tensor, weights: Sequence[Matrix], biases: Sequence[Tensor] | None, gated: bool, residual: Tensor | None
) -> list[Tensor]:
    count, depth = x.shape
    widths = [weight.shape[0] for weight in weights[: 1 if gated else None]]
    outs = [x.new_empty(count, width) for width in widths]
    weights = [contiguous(weight) for weight in weights]
    warps = 4
    if count == 1:
        rows = 1
        columns, step, warps = streaming_tile(x.device, sum(widths), depth, weights_per_value(weights[0]))
    elif count <= _FEW_ROWS:
        rows, columns, step = _FEW_ROWS, MIN_DOT, 32 if scalar_dots(x) else 64
    else:  # Tall tiles, so that many rows share the work of widening each weight.
        rows, columns, step, warps = (32, 32, 16, 4) if scalar_dots(x) else (128, 64, 32, 8)

    places = [min(i, len(weights) - 1) for i in range(_MAX_WEIGHTS)]
    values, scales = zip(*(pointers(weights[i]) for i in places), strict=True)
    n0, n1, n2, n3 = widths + [0] * (_MAX_WEIGHTS - len(widths))
    launch(
        _project, (sum(triton.cdiv(width, columns) for width in widths), triton.cdiv(count, rows)),
        x.contiguous(), None if residual is None else residual.contiguous(), count,
        *outs, *[outs[-1]] * (_MAX_WEIGHTS - len(outs)),
        *values, *scales, *(biases[i].contiguous() if biases else None for i in places), **layout(weights[0]),
        N0=n0, N1=n1, N2=n2, N3=n3, DEPTH=depth, GATED=gated, ROWS=rows, COLUMNS=columns, STEP=min(step, padded(depth)),
        num_warps=warps, num_stages=3, **all_registers(x) if count > _FEW_ROWS else {},
    )  # fmt: skip
    return outs


def project(
    x: Tensor,
    weights: Sequence[Matrix],
    biases: Sequence[Tensor] | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, ...]:
    def launch_key(i: int) -> object:
        return storage(weights[i]), i // _MAX_WEIGHTS, biases[i].dtype if biases and not activation else None

    outs: list[Tensor] = []
    for _, group in itertools.groupby(range(len(weights)), launch_key):  # Neighbours of one format share a launch.
        indices = list(group)
        alike = [weights[i] for i in indices]
        their_biases = [biases[i].to(biases[indices[0]].dtype) for i in indices] if biases else None
        if x.shape[0] <= _FEW_ROWS or not isinstance(alike[0], Tensor):
            outs += _launch(x, alike, their_biases, activation is not None, residual)
            continue
        products = reference.project(x, alike, their_biases)
        if activation:
            products = (swiglu(*products),)
        outs += products if residual is None else [products[0].add_(residual)]
    return tuple(outs)
