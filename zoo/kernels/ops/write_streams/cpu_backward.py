"""The gradients of `write_streams`, as `op.py` gives them. One program owns one token."""

from torch import Tensor

from zoo.kernels.cpu.launch import kernel
from zoo.kernels.cpu.simd import LANES, Pointer, at, fill, load, sigmoid, splat, store
from zoo.kernels.cpu.tile import dot


@kernel
def _gradients(
    token: int, x: Pointer, gates: Pointer, grad_out: Pointer, grad_x: Pointer, grad_gates: Pointer,
    count: int, width: int,
) -> None:  # fmt: skip
    for row in range(token * count, (token + 1) * count):
        share = sigmoid(splat(gates, row))
        along_x = dot(at(grad_out, row * width), at(x, token * width), width)
        store(grad_gates, row, 2.0 * share * (1.0 - share) * along_x, 1)
    for i in range(0, width, LANES):
        dx = fill(0.0)
        for row in range(token * count, (token + 1) * count):
            dx += 2.0 * sigmoid(splat(gates, row)) * load(grad_out, row * width + i, width - i)
        store(grad_x, token * width + i, dx, width - i)


def gradients(x: Tensor, gates: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    tokens, count, width = grad_out.shape
    grad_x, grad_gates = x.new_empty(x.shape), gates.new_empty(gates.shape)
    _gradients[tokens](x, gates, grad_out, grad_x, grad_gates, count, width)
    return grad_x, grad_gates
