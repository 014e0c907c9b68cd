"""out = the sum over C of streams * sigmoid(gates), for streams and gates [T, C, H]. One program owns one token."""

from torch import Tensor

from zoo.kernels.cpu.launch import kernel
from zoo.kernels.cpu.simd import LANES, Pointer, fill, load, sigmoid, store


@kernel
def _read(token: int, streams: Pointer, gates: Pointer, out: Pointer, count: int, width: int) -> None:
    for i in range(0, width, LANES):
        mixed = fill(0.0)
        for stream in range(token * count, (token + 1) * count):
            offset = stream * width + i
            mixed += load(streams, offset, width - i) * sigmoid(load(gates, offset, width - i))
        store(out, token * width + i, mixed, width - i)


def read_streams(streams: Tensor, gates: Tensor) -> Tensor:
    tokens, count, width = streams.shape
    out = streams.new_empty(tokens, width)
    _read[tokens](streams, gates, out, count, width)
    return out
