"""The backward pass of out = silu(gate) * up: dgate = dout * silu'(gate) * up, and dup = dout * silu(gate).

All tensors are [T, I]. One program owns one row.
"""

from torch import Tensor

from zoo.kernels.cpu.launch import kernel
from zoo.kernels.cpu.simd import LANES, Floats, Pointer, inline, load, sigmoid, store


@inline
def silu_and_slope(x: Floats) -> tuple[Floats, Floats]:
    """silu(x) and its derivative."""
    sigmoid_x = sigmoid(x)
    return x * sigmoid_x, sigmoid_x * (1.0 + x * (1.0 - sigmoid_x))


@kernel
def _gradients(
    row: int, gate: Pointer, up: Pointer, grad_out: Pointer, grad_gate: Pointer, grad_up: Pointer, width: int
) -> None:
    end = (row + 1) * width
    for i in range(row * width, end, LANES):
        silu, slope = silu_and_slope(load(gate, i, end - i))
        dout = load(grad_out, i, end - i)
        store(grad_gate, i, dout * slope * load(up, i, end - i), end - i)
        store(grad_up, i, dout * silu, end - i)


def gradients(gate: Tensor, up: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = grad_out.shape
    grad_gate = grad_out.new_empty(rows, width)
    grad_up = grad_out.new_empty(rows, width)
    _gradients[rows](gate.contiguous(), up.contiguous(), grad_out, grad_gate, grad_up, width)
    return grad_gate, grad_up
