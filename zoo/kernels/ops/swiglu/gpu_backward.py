"""The backward pass of out = silu(gate) * up: dgate = dout * silu'(gate) * up, and dup = dout * silu(gate).

All tensors are [T, I]. One program owns `_BLOCK` columns of one row.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.ops.swiglu.gpu import sigmoid

_BLOCK = 1024


@triton.jit
def silu_and_slope(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """silu(x) and its derivative."""
    sigmoid_x = sigmoid(x)
    return x * sigmoid_x, sigmoid_x * (1 + x * (1 - sigmoid_x))


@triton.jit
def _gradients(
    gate: tl.tensor, up: tl.tensor, grad_out: tl.tensor, grad_gate: tl.tensor, grad_up: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    mask = columns < WIDTH
    silu, slope = silu_and_slope(tl.load(gate + offsets, mask, 0.0).to(tl.float32))
    dout = tl.load(grad_out + offsets, mask, 0.0).to(tl.float32)
    tl.store(grad_gate + offsets, dout * slope * tl.load(up + offsets, mask, 0.0).to(tl.float32), mask)
    tl.store(grad_up + offsets, dout * silu, mask)


def gradients(gate: Tensor, up: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = grad_out.shape
    grad_gate = grad_out.new_empty(rows, width)
    grad_up = grad_out.new_empty(rows, width)
    grid = rows, triton.cdiv(width, _BLOCK)
    launch_with_best_warps(
        _gradients, grid, 4, gate.contiguous(), up.contiguous(), grad_out, grad_gate, grad_up, WIDTH=width, BLOCK=_BLOCK
    )
    return grad_gate, grad_up
