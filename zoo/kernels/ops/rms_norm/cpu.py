"""out[t] = x[t] / sqrt(mean(x[t]^2) + eps) * weight, for x of [T, H]. One program owns `_ROWS` rows."""

import math

import torch
from torch import Tensor

from zoo.kernels.cpu.launch import kernel, real
from zoo.kernels.cpu.simd import LANES, Pointer, at, fill, inline, load, store, total
from zoo.kernels.layout import unit_stride

_ROWS = 16


@inline
def normalise(x: Pointer, weight: Pointer, out: Pointer, width: int, eps: float) -> None:
    squares = fill(0.0)
    for i in range(0, width, LANES):
        value = load(x, i, width - i)
        squares += value * value
    scale = 1.0 / math.sqrt(total(squares) / width + eps)
    for i in range(0, width, LANES):
        store(out, i, load(x, i, width - i) * scale * load(weight, i, width - i), width - i)


@kernel
def _rms_norm(
    program: int, x: Pointer, weight: Pointer, out: Pointer, stride: int, rows: int, width: int, eps: int
) -> None:
    for row in range(program * _ROWS, min(rows, (program + 1) * _ROWS)):
        normalise(at(x, row * stride), weight, at(out, row * width), width, real(eps))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = unit_stride(x)
    rows, width = x.shape
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    _rms_norm[math.ceil(rows / _ROWS)](x, weight.contiguous(), out, x.stride(0), rows, width, float(eps))
    return out
