"""The gradients of `stream_norm`, as `op.py` gives them, for streams [T, C, H].

One program owns one stream of `_TOKENS` tokens, and writes their partial sum of dweight.
"""

import math

from torch import Tensor

from zoo.kernels.cpu.launch import fp32, kernel, real
from zoo.kernels.cpu.simd import LANES, Pointer, at, fill, load, store, total
from zoo.kernels.cpu.tile import dot

_TOKENS = 32


@kernel
def _gradients(
    program: int, streams: Pointer, weights: Pointer, grad_out: Pointer, grad_streams: Pointer,
    weight_partials: Pointer, tokens: int, count: int, width: int, eps: int, scale: int,
) -> None:  # fmt: skip
    block, stream = divmod(program, count)
    weight, dweight = at(weights, stream * width), at(weight_partials, program * width)
    for token in range(block * _TOKENS, min(tokens, (block + 1) * _TOKENS)):
        start = (token * count + stream) * width
        x, dx = at(streams, start), at(grad_streams, start)
        rstd = 1.0 / math.sqrt(dot(x, x, width) / width + real(eps))
        products = fill(0.0)
        for i in range(0, width, LANES):
            left = width - i
            x_hat, dy = load(x, i, left) * rstd, load(grad_out, start + i, left) * real(scale)
            dx_hat = dy * (load(weight, i, left) + 1.0)
            store(dweight, i, load(dweight, i, left) + dy * x_hat, left)
            store(dx, i, dx_hat, left)  # The next loop turns it into dx.
            products += dx_hat * x_hat
        along_x = total(products) / width * rstd
        for i in range(0, width, LANES):
            store(dx, i, (load(dx, i, width - i) - load(x, i, width - i) * along_x) * rstd, width - i)


def gradients(streams: Tensor, weight: Tensor, grad_out: Tensor, eps: float, scale: float) -> tuple[Tensor, Tensor]:
    streams = fp32(streams)
    tokens, count, width = streams.shape
    grad_streams = streams.new_empty(streams.shape)
    weight_partials = streams.new_zeros(math.ceil(tokens / _TOKENS), count * width)
    _gradients[len(weight_partials) * count](
        streams, fp32(weight), fp32(grad_out), grad_streams, weight_partials, tokens, count, width, eps, scale
    )
    return grad_streams, weight_partials.sum(0)
