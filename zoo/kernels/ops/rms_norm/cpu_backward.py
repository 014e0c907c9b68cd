"""The gradients of n * weight * silu(gate), with n = x * r and r = 1 / sqrt(mean(x^2) + eps), for x of [T, H].

dx = r (dn - n mean(dn n)). One program owns `_ROWS` rows, and leaves their share of the weight's gradient.
"""

import math

from torch import Tensor

from zoo.kernels.cpu.launch import fp32, kernel, real
from zoo.kernels.cpu.simd import LANES, Pointer, at, fill, given, load, store, total
from zoo.kernels.ops.swiglu.cpu_backward import silu_and_slope

_ROWS = 32


@kernel
def _gradients(
    program: int, x: Pointer, weight: Pointer, gate: Pointer, grad: Pointer,
    of_x: Pointer, of_weight: Pointer, of_gate: Pointer, rows: int, width: int, eps: int, offset: int,
) -> None:  # fmt: skip
    share = at(of_weight, program * width)
    for row in range(program * _ROWS, min(rows, (program + 1) * _ROWS)):
        first, squares, along = row * width, fill(0.0), fill(0.0)
        for i in range(0, width, LANES):
            squares += load(x, first + i, width - i) * load(x, first + i, width - i)
        scale = 1.0 / math.sqrt(total(squares) / width + real(eps))
        for i in range(0, width, LANES):
            left = width - i
            normal, factor = load(x, first + i, left) * scale, load(weight, i, left) + offset
            incoming = load(grad, first + i, left)
            if given(gate):
                value, slope = silu_and_slope(load(gate, first + i, left))
                store(of_gate, first + i, incoming * normal * factor * slope, left)
                incoming *= value
            store(share, i, load(share, i, left) + incoming * normal, left)
            store(of_x, first + i, incoming * factor, left)
            along += incoming * factor * normal
        pull = total(along) / width * scale
        for i in range(first, first + width, LANES):
            left = first + width - i
            store(of_x, i, (load(of_x, i, left) - load(x, i, left) * pull) * scale, left)


def gradients(
    x: Tensor, weight: Tensor, gate: Tensor | None, grad: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    x, gate = fp32(x).contiguous(), None if gate is None else fp32(gate).contiguous()
    (rows, width), of_x, of_gate = x.shape, x.new_empty(x.shape), None if gate is None else x.new_empty(x.shape)
    shares = x.new_zeros(math.ceil(rows / _ROWS), width)
    _gradients[len(shares)](
        x, fp32(weight).contiguous(), gate, fp32(grad), of_x, shares, of_gate, rows, width, eps, zero_centered
    )
    return of_x, shares.sum(0), of_gate
