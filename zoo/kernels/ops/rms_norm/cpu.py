"""out = x / sqrt(mean(x^2) + eps) * (weight + offset), times silu(gate) if there is a gate.

x, gate and out are [T, H], and weight is [H]. The offset is 1 for a zero-centred weight, and otherwise 0.
One program owns `_ROWS` rows.
"""

import math

from torch import Tensor

from zoo.kernels.cpu.launch import fp32, fp32_or_bfloat16, in_dtype, kernel, real
from zoo.kernels.cpu.simd import LANES, Pointer, at, fill, gate_values, given, inline, load, store, total
from zoo.kernels.layout import unit_stride

_ROWS = 16


@inline
def normalise(x: Pointer, weight: Pointer, out: Pointer, width: int, eps: float, offset: int) -> None:
    squares = fill(0.0)
    for i in range(0, width, LANES):
        value = load(x, i, width - i)
        squares += value * value
    rstd = 1.0 / math.sqrt(total(squares) / width + eps)
    for i in range(0, width, LANES):
        store(out, i, load(x, i, width - i) * rstd * (load(weight, i, width - i) + offset), width - i)


@kernel
def _rms_norm(
    program: int, x: Pointer, weight: Pointer, gate: Pointer, out: Pointer,
    stride: int, rows: int, width: int, eps: int, offset: int,
) -> None:  # fmt: skip
    for row in range(program * _ROWS, min(rows, (program + 1) * _ROWS)):
        normalise(at(x, row * stride), weight, at(out, row * width), width, real(eps), offset)
        if given(gate):
            for i in range(row * width, (row + 1) * width, LANES):
                remaining = (row + 1) * width - i
                store(out, i, gate_values(load(gate, i, remaining), load(out, i, remaining)), remaining)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False, gate: Tensor | None = None
) -> Tensor:
    inputs = unit_stride(fp32_or_bfloat16(x) if gate is None else fp32(x))
    rows, width = x.shape
    out = inputs.new_empty(rows, width)
    _rms_norm[math.ceil(rows / _ROWS)](
        inputs, weight.contiguous(), None if gate is None else fp32(gate).contiguous(), out,
        inputs.stride(0), rows, width, float(eps), bool(zero_centered),
    )  # fmt: skip
    return in_dtype(out, x.dtype)
