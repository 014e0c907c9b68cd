"""The gradients of x * sigmoid(gate), all of [T, heads, D]. One program owns one token."""

from torch import Tensor

from zoo.kernels.cpu.launch import kernel
from zoo.kernels.cpu.simd import LANES, Pointer, load, sigmoid, store


@kernel
def _gradients(
    token: int, x: Pointer, gate: Pointer, grad: Pointer, of_x: Pointer, of_gate: Pointer, width: int
) -> None:
    end = (token + 1) * width
    for i in range(token * width, end, LANES):
        share = sigmoid(load(gate, i, end - i))
        passed = load(grad, i, end - i) * share
        store(of_x, i, passed, end - i)
        store(of_gate, i, passed * (1.0 - share) * load(x, i, end - i), end - i)


def gradients(x: Tensor, gate: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    results = grad.new_empty(grad.shape), grad.new_empty(grad.shape)
    _gradients[len(grad)](x.contiguous(), gate.contiguous(), grad, *results, grad.shape[1:].numel())
    return results
