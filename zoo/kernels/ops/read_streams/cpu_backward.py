"""The gradients of `read_streams`, as `op.py` gives them. One program owns one stream of one token."""

from torch import Tensor

from zoo.kernels.cpu.launch import kernel
from zoo.kernels.cpu.simd import LANES, Pointer, load, sigmoid, store


@kernel
def _gradients(
    row: int, streams: Pointer, gates: Pointer, grad_out: Pointer, grad_streams: Pointer, grad_gates: Pointer,
    count: int, width: int,
) -> None:  # fmt: skip
    for i in range(0, width, LANES):
        offset, left = row * width + i, width - i
        share = sigmoid(load(gates, offset, left))
        dx = load(grad_out, row // count * width + i, left) * share
        store(grad_streams, offset, dx, left)
        store(grad_gates, offset, dx * (1.0 - share) * load(streams, offset, left), left)


def gradients(streams: Tensor, gates: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    tokens, count, width = streams.shape
    grad_streams, grad_gates = streams.new_empty(streams.shape), gates.new_empty(gates.shape)
    _gradients[tokens * count](streams, gates, grad_out, grad_streams, grad_gates, count, width)
    return grad_streams, grad_gates
