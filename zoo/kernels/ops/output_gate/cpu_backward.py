"""The backward pass of out = x * sigmoid(gate): dx = dout * sigmoid(gate), and dgate = dx * (1 - sigmoid(gate)) * x.

All tensors are [T, heads, D]. One program owns one token.
"""

from torch import Tensor

from zoo.kernels.cpu.launch import kernel
from zoo.kernels.cpu.simd import LANES, Pointer, load, sigmoid, store


@kernel
def _gradients(
    token: int, x: Pointer, gate: Pointer, grad_out: Pointer, grad_x: Pointer, grad_gate: Pointer, width: int
) -> None:
    end = (token + 1) * width
    for i in range(token * width, end, LANES):
        sigmoid_gate = sigmoid(load(gate, i, end - i))
        dx = load(grad_out, i, end - i) * sigmoid_gate
        store(grad_x, i, dx, end - i)
        store(grad_gate, i, dx * (1.0 - sigmoid_gate) * load(x, i, end - i), end - i)


def gradients(x: Tensor, gate: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    tokens, heads, dim = grad_out.shape
    grad_x = grad_out.new_empty(grad_out.shape)
    grad_gate = grad_out.new_empty(grad_out.shape)
    _gradients[tokens](x.contiguous(), gate.contiguous(), grad_out, grad_x, grad_gate, heads * dim)
    return grad_x, grad_gate
