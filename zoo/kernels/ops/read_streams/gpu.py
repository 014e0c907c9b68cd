"""out = the sum over C of streams * sigmoid(gates), for streams and gates [T, C, H].

One program owns `CHANNELS` channels of one token.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.ops.swiglu.gpu import sigmoid

CHANNELS, WARPS = 512, 2  # Each thread loads eight values, which in 16 bits are one 16-byte load.


@triton.jit
def _read(
    streams: tl.tensor, gates: tl.tensor, out: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    mixed = tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(COUNT):
        offsets = (token * COUNT + stream) * WIDTH + columns
        share = sigmoid(tl.load(gates + offsets, mask, 0.0).to(tl.float32))
        mixed += tl.load(streams + offsets, mask, 0.0).to(tl.float32) * share
    tl.store(out + token * WIDTH + columns, mixed, mask)


def read_streams(streams: Tensor, gates: Tensor) -> Tensor:
    tokens, count, width = streams.shape
    out, grid = streams.new_empty(tokens, width), (tokens, triton.cdiv(width, CHANNELS))
    launch_with_best_warps(_read, grid, WARPS, streams, gates, out, COUNT=count, WIDTH=width, BLOCK=CHANNELS)
    return out
