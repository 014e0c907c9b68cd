"""out = x / sqrt(mean(x^2) + eps) * (1 + weight) * scale, for x and out [T, C, H] and weight [C, H].

One program owns one stream of one token.
"""

import math

from torch import Tensor

from zoo.kernels.cpu.launch import kernel, real
from zoo.kernels.cpu.simd import LANES, Pointer, at, load, store
from zoo.kernels.cpu.tile import dot


@kernel
def _normalise(
    row: int, streams: Pointer, weights: Pointer, out: Pointer, count: int, width: int, eps: int, scale: int
) -> None:
    x, weight = at(streams, row * width), at(weights, row % count * width)
    factor = real(scale) / math.sqrt(dot(x, x, width) / width + real(eps))
    for i in range(0, width, LANES):
        store(out, row * width + i, load(x, i, width - i) * factor * (load(weight, i, width - i) + 1.0), width - i)


def stream_norm(streams: Tensor, weight: Tensor, eps: float, scale: float) -> Tensor:
    tokens, count, width = streams.shape
    out = streams.new_empty(streams.shape)
    _normalise[tokens * count](streams, weight, out, count, width, eps, scale)
    return out
