"""out = silu(gate) * up, where all three are [T, I]. One program owns `_BLOCK` columns of one row."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.layout import unit_stride

_BLOCK = 1024  # With four warps, each thread loads eight values, which in 16 bits are one 16-byte load.


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    # The clamp keeps exp from overflowing. It uses tl.where, because tl.minimum could turn a NaN into a number.
    return 1.0 / (1.0 + tl.exp(tl.where(x < -88.0, 88.0, -x)))


@triton.jit
def gate_values(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """silu(gate) * up."""
    return gate * sigmoid(gate) * up


@triton.jit
def _swiglu(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate_tile = tl.load(gate + row * gate_stride + columns, mask, 0.0).to(tl.float32)
    up_tile = tl.load(up + row * up_stride + columns, mask, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate_values(gate_tile, up_tile), mask)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = unit_stride(gate), unit_stride(up)
    rows, width = gate.shape
    out = gate.new_empty(rows, width)
    grid = rows, triton.cdiv(width, _BLOCK)
    launch_with_best_warps(_swiglu, grid, 4, gate, up, out, gate.stride(0), up.stride(0), WIDTH=width, BLOCK=_BLOCK)
    return out
