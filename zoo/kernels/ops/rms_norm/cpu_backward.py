"""The backward pass of out = y * silu(gate), or of y alone, for x and gate [T, H] and weight [H].

    forward:   rstd = 1 / sqrt(mean(x^2) + eps)     x_hat = x * rstd     y = x_hat * (weight + offset)
    backward:  dx_hat = dy * (weight + offset)     dx = rstd * (dx_hat - x_hat * mean(dx_hat * x_hat))
               dweight = sum over rows of dy * x_hat     dgate = dout * y * silu'(gate)

One program owns `_ROWS` rows, and writes their partial sum of dweight.
"""

import math

from torch import Tensor

from zoo.kernels.cpu.launch import fp32, kernel, real
from zoo.kernels.cpu.simd import LANES, Pointer, at, fill, given, load, store, total
from zoo.kernels.ops.swiglu.cpu_backward import silu_and_slope

_ROWS = 32


@kernel
def _gradients(
    program: int, x: Pointer, weight: Pointer, gate: Pointer, grad_out: Pointer,
    grad_x: Pointer, weight_partials: Pointer, grad_gate: Pointer, rows: int, width: int, eps: int, offset: int,
) -> None:  # fmt: skip
    dweight = at(weight_partials, program * width)
    for row in range(program * _ROWS, min(rows, (program + 1) * _ROWS)):
        start = row * width
        squares = fill(0.0)
        dx_hat_dot_x_hat = fill(0.0)
        for i in range(0, width, LANES):
            squares += load(x, start + i, width - i) * load(x, start + i, width - i)
        rstd = 1.0 / math.sqrt(total(squares) / width + real(eps))
        for i in range(0, width, LANES):
            remaining = width - i
            x_hat = load(x, start + i, remaining) * rstd
            w = load(weight, i, remaining) + offset
            dy = load(grad_out, start + i, remaining)
            if given(gate):
                silu, slope = silu_and_slope(load(gate, start + i, remaining))
                store(grad_gate, start + i, dy * x_hat * w * slope, remaining)
                dy *= silu
            store(dweight, i, load(dweight, i, remaining) + dy * x_hat, remaining)
            store(grad_x, start + i, dy * w, remaining)  # dx_hat, which the next loop turns into dx.
            dx_hat_dot_x_hat += dy * w * x_hat
        projection = total(dx_hat_dot_x_hat) / width * rstd
        for i in range(start, start + width, LANES):
            remaining = start + width - i
            store(grad_x, i, (load(grad_x, i, remaining) - load(x, i, remaining) * projection) * rstd, remaining)


def gradients(
    x: Tensor, weight: Tensor, gate: Tensor | None, grad_out: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    x = fp32(x).contiguous()
    gate = None if gate is None else fp32(gate).contiguous()
    rows, width = x.shape
    grad_x = x.new_empty(x.shape)
    grad_gate = None if gate is None else x.new_empty(x.shape)
    programs = math.ceil(rows / _ROWS)
    weight_partials = x.new_zeros(programs, width)
    _gradients[programs](
        x, fp32(weight).contiguous(), gate, fp32(grad_out),
        grad_x, weight_partials, grad_gate, rows, width, eps, zero_centered,
    )  # fmt: skip
    return grad_x, weight_partials.sum(0), grad_gate
