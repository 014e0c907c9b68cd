"""out_i = x @ weight_i.T + bias_i, then SwiGLU or a residual, for x of [T, K] and weights of [N_i, K].

Up to 16 rows are bound by reading the weights, and take one launch for up to four of them. One program owns COLUMNS
rows of one weight (when gated, the same rows of both) and streams them once. A single row multiplies on the scalar
units, which allows narrow programs and so enough of them to fill the card; more rows use the matrix units.
Above 16 rows the product is an ordinary large GEMM, and goes to the vendor's library.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.gpu.launch import card, launch
from zoo.kernels.gpu.tiles import MIN_DOT, padded, scalar_dots
from zoo.kernels.ops.project import reference
from zoo.kernels.ops.swiglu.gpu import gate_values, swiglu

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
    x: tl.tensor, out: tl.tensor, residual: tl.tensor, count: tl.tensor,
    w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor,
    b0: tl.tensor, b1: tl.tensor, b2: tl.tensor, b3: tl.tensor,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, N3: tl.constexpr, DEPTH: tl.constexpr,
    GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    # Find this program's weight. The outputs lie one after another in `out`, each of them dense.
    block = tl.program_id(0)
    end0 = (N0 + COLUMNS - 1) // COLUMNS
    end1 = end0 + (N1 + COLUMNS - 1) // COLUMNS
    end2 = end1 + (N2 + COLUMNS - 1) // COLUMNS
    in0, in1, in2 = block < end0, block < end1, block < end2
    weight = tl.where(in0, w0, tl.where(in1, w1, tl.where(in2, w2, w3)))
    width = tl.where(in0, N0, tl.where(in1, N1, tl.where(in2, N2, N3)))
    offset = tl.where(in0, 0, tl.where(in1, N0, tl.where(in2, N0 + N1, N0 + N1 + N2)))
    block -= tl.where(in0, 0, tl.where(in1, end0, tl.where(in2, end1, end2)))

    rows, columns = tl.arange(0, ROWS)[:, None], block * COLUMNS + tl.arange(0, COLUMNS)
    weight_rows = columns.to(tl.int64)[:, None] * DEPTH
    sums = tl.zeros((COLUMNS, STEP), tl.float32) if ROWS == 1 else tl.zeros((ROWS, COLUMNS), tl.float32)
    up = tl.zeros_like(sums)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        inputs = tl.load(x + rows * DEPTH + k, (rows < count) & (k < DEPTH), 0.0)
        inside = (columns[:, None] < width) & (k < DEPTH)
        sums = accumulate(inputs, tl.load(weight + weight_rows + k, inside, 0.0), sums, ROWS)
        if GATED:
            up = accumulate(inputs, tl.load(w1 + weight_rows + k, inside, 0.0), up, ROWS)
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
    places, stored = offset * count + rows * width + columns[None, :], (rows < count) & (columns[None, :] < width)
    if residual is not None:
        result += tl.load(residual + places, stored, 0.0).to(tl.float32)
    tl.store(out + places, result, stored)


def _few_rows(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] | None, gated: bool, residual: Tensor | None
) -> tuple[Tensor, ...]:
    if len(weights) > _MAX_WEIGHTS or any(len({t.dtype for t in group}) > 1 for group in (weights, biases or ())):
        raise KernelError(f"the triton projection takes up to {_MAX_WEIGHTS} weights, all of one dtype")
    count, depth = x.shape
    widths = [weight.shape[0] for weight in weights[: 1 if gated else None]]
    out = x.new_empty(count * sum(widths))
    if count == 1:  # Narrower programs until there are two for every multiprocessor.
        rows, step = 1, min(512, padded(depth))
        columns = 2048 // step  # Sixteen sums a thread.
        while columns > 2 and sum(widths) < 2 * columns * card(x.device).multiprocessors:
            columns //= 2
    else:
        rows, columns, step = _FEW_ROWS, MIN_DOT, 32 if scalar_dots(x) else 64

    def filled(tensors: Sequence[Tensor] | None) -> list[Tensor | None]:
        return [tensors[min(i, len(tensors) - 1)].contiguous() if tensors else None for i in range(_MAX_WEIGHTS)]

    n0, n1, n2, n3 = widths + [0] * (_MAX_WEIGHTS - len(widths))
    launch(
        _project, (sum(triton.cdiv(width, columns) for width in widths),),
        x.contiguous(), out, None if residual is None else residual.contiguous(),
        count, *filled(weights), *filled(biases),
        N0=n0, N1=n1, N2=n2, N3=n3, DEPTH=depth, GATED=gated, ROWS=rows, COLUMNS=columns, STEP=min(step, padded(depth)),
        num_warps=4, num_stages=3,
    )  # fmt: skip
    parts = out.split([count * width for width in widths])
    return tuple(part.view(count, width) for part, width in zip(parts, widths, strict=True))


def project(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if x.shape[0] <= _FEW_ROWS:
        return _few_rows(x, weights, biases, activation is not None, residual)
    outs = reference.project(x, weights, biases)
    if activation:
        outs = (swiglu(*outs),)
    return outs if residual is None else (outs[0].add_(residual),)
