"""The gradients of `write_streams`, as `op.py` gives them. One program owns one token."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.ops.swiglu.gpu import sigmoid


@triton.jit
def _gradients(
    x: tl.tensor, gates: tl.tensor, grad_out: tl.tensor, grad_x: tl.tensor, grad_gates: tl.tensor,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    values = tl.load(x + token * WIDTH + columns, mask, 0.0).to(tl.float32)
    dx = tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(COUNT):
        row = token * COUNT + stream
        share = sigmoid(tl.load(gates + row).to(tl.float32))
        dout = tl.load(grad_out + row * WIDTH + columns, mask, 0.0).to(tl.float32)
        tl.store(grad_gates + row, 2 * share * (1 - share) * tl.sum(dout * values))
        dx += 2 * share * dout
    tl.store(grad_x + token * WIDTH + columns, dx, mask)


def gradients(x: Tensor, gates: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    tokens, count, width = grad_out.shape
    grad_x, grad_gates = x.new_empty(x.shape), gates.new_empty(gates.shape)
    launch_with_best_warps(
        _gradients, (tokens,), 8, x, gates, grad_out, grad_x, grad_gates,
        COUNT=count, WIDTH=width, BLOCK=triton.next_power_of_2(width),
    )  # fmt: skip
    return grad_x, grad_gates
