"""The gradients of silu(gate) * up, all of [T, I]. One program owns `_BLOCK` columns of one row."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.ops.swiglu.gpu import sigmoid

_BLOCK = 1024


@triton.jit
def silu_and_slope(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    share = sigmoid(x)
    return x * share, share * (1 + x * (1 - share))


@triton.jit
def _gradients(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor, of_gate: tl.tensor, of_up: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    value, slope = silu_and_slope(tl.load(gate + place, inside, 0.0).to(tl.float32))
    incoming = tl.load(grad + place, inside, 0.0).to(tl.float32)
    tl.store(of_gate + place, incoming * slope * tl.load(up + place, inside, 0.0).to(tl.float32), inside)
    tl.store(of_up + place, incoming * value, inside)


def gradients(gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    (rows, width), results = grad.shape, (grad.new_empty(grad.shape), grad.new_empty(grad.shape))
    grid = rows, triton.cdiv(width, _BLOCK)
    launch(_gradients, grid, gate.contiguous(), up.contiguous(), grad, *results, WIDTH=width, BLOCK=_BLOCK)
    return results
