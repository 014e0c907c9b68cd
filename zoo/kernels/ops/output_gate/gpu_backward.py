"""The gradients of x * sigmoid(gate), all of [T, heads, D]. One program owns `_BLOCK` values of one token."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.ops.swiglu.gpu import sigmoid

_BLOCK = 1024


@triton.jit
def _gradients(
    x: tl.tensor, gate: tl.tensor, grad: tl.tensor, of_x: tl.tensor, of_gate: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    share = sigmoid(tl.load(gate + place, inside, 0.0).to(tl.float32))
    passed = tl.load(grad + place, inside, 0.0).to(tl.float32) * share
    tl.store(of_x + place, passed, inside)
    tl.store(of_gate + place, passed * (1 - share) * tl.load(x + place, inside, 0.0).to(tl.float32), inside)


def gradients(x: Tensor, gate: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    width, results = grad.shape[1:].numel(), (grad.new_empty(grad.shape), grad.new_empty(grad.shape))
    grid = grad.shape[0], triton.cdiv(width, _BLOCK)
    launch(_gradients, grid, x.contiguous(), gate.contiguous(), grad, *results, WIDTH=width, BLOCK=_BLOCK)
    return results
