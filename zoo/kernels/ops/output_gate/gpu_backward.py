"""The backward pass of out = x * sigmoid(gate): dx = dout * sigmoid(gate), and dgate = dx * (1 - sigmoid(gate)) * x.

All tensors are [T, heads, D]. One program owns `_BLOCK` values of one token.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.ops.swiglu.gpu import sigmoid

_BLOCK = 1024


@triton.jit
def _gradients(
    x: tl.tensor, gate: tl.tensor, grad_out: tl.tensor, grad_x: tl.tensor, grad_gate: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    mask = columns < WIDTH
    sigmoid_gate = sigmoid(tl.load(gate + offsets, mask, 0.0).to(tl.float32))
    dx = tl.load(grad_out + offsets, mask, 0.0).to(tl.float32) * sigmoid_gate
    tl.store(grad_x + offsets, dx, mask)
    tl.store(grad_gate + offsets, dx * (1 - sigmoid_gate) * tl.load(x + offsets, mask, 0.0).to(tl.float32), mask)


def gradients(x: Tensor, gate: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    tokens, heads, dim = grad_out.shape
    width = heads * dim
    grad_x = grad_out.new_empty(grad_out.shape)
    grad_gate = grad_out.new_empty(grad_out.shape)
    grid = tokens, triton.cdiv(width, _BLOCK)
    launch_with_best_warps(
        _gradients, grid, 4, x.contiguous(), gate.contiguous(), grad_out, grad_x, grad_gate, WIDTH=width, BLOCK=_BLOCK
    )
    return grad_x, grad_gate
