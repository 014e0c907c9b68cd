"""The gradients of silu(gate) * up, all of [T, I]. One program owns one row."""

from torch import Tensor

from zoo.kernels.cpu.launch import kernel
from zoo.kernels.cpu.simd import LANES, Floats, Pointer, inline, load, sigmoid, store


@inline
def silu_and_slope(x: Floats) -> tuple[Floats, Floats]:
    share = sigmoid(x)
    return x * share, share * (1.0 + x * (1.0 - share))


@kernel
def _gradients(
    row: int, gate: Pointer, up: Pointer, grad: Pointer, of_gate: Pointer, of_up: Pointer, width: int
) -> None:
    end = (row + 1) * width
    for i in range(row * width, end, LANES):
        value, slope = silu_and_slope(load(gate, i, end - i))
        incoming = load(grad, i, end - i)
        store(of_gate, i, incoming * slope * load(up, i, end - i), end - i)
        store(of_up, i, incoming * value, end - i)


def gradients(gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    results = grad.new_empty(grad.shape), grad.new_empty(grad.shape)
    _gradients[len(grad)](gate.contiguous(), up.contiguous(), grad, *results, grad.shape[1])
    return results
