"""out = silu(gate) * up, all of [T, I]. One program owns `_BLOCK` columns of one row."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.layout import unit_stride

_BLOCK = 1024  # Four warps, each thread loading 16 bytes.


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(tl.where(x < -88.0, 88.0, -x)))  # No overflow, and NaN stays NaN.


@triton.jit
def gate_values(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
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
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    g = tl.load(gate + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    u = tl.load(up + row * up_stride + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate_values(g, u), inside)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = unit_stride(gate), unit_stride(up)
    rows, width = gate.shape
    out = gate.new_empty(rows, width)
    launch(
        _swiglu,
        (rows, triton.cdiv(width, _BLOCK)),
        gate,
        up,
        out,
        gate.stride(0),
        up.stride(0),
        WIDTH=width,
        BLOCK=_BLOCK,
    )
    return out
