"""out = streams + 2 * sigmoid(gates) * x, for streams [T, C, H], x [T, H] and gates [T, C].

One program owns one stream of one token.
"""

from torch import Tensor

from zoo.kernels.cpu.launch import kernel
from zoo.kernels.cpu.simd import LANES, Pointer, load, sigmoid, splat, store


@kernel
def _write(row: int, streams: Pointer, x: Pointer, gates: Pointer, out: Pointer, count: int, width: int) -> None:
    share = 2.0 * sigmoid(splat(gates, row))
    for i in range(0, width, LANES):
        offset, left = row * width + i, width - i
        store(out, offset, load(streams, offset, left) + share * load(x, row // count * width + i, left), left)


def write_streams(streams: Tensor, x: Tensor, gates: Tensor) -> Tensor:
    tokens, count, width = streams.shape
    out = streams.new_empty(streams.shape)
    _write[tokens * count](streams, x, gates, out, count, width)
    return out
