"""out = streams + 2 * sigmoid(gates) * x, for streams [T, C, H], x [T, H] and gates [T, C].

One program owns some channels of one stream of one token.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.ops.read_streams.gpu import CHANNELS, WARPS
from zoo.kernels.ops.swiglu.gpu import sigmoid


@triton.jit
def _write(
    streams: tl.tensor, x: tl.tensor, gates: tl.tensor, out: tl.tensor,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = row * WIDTH + columns, columns < WIDTH
    share = 2 * sigmoid(tl.load(gates + row).to(tl.float32))
    added = tl.load(x + row // COUNT * WIDTH + columns, mask, 0.0).to(tl.float32) * share
    tl.store(out + offsets, tl.load(streams + offsets, mask, 0.0).to(tl.float32) + added, mask)


def write_streams(streams: Tensor, x: Tensor, gates: Tensor) -> Tensor:
    tokens, count, width = streams.shape
    out, grid = streams.new_empty(streams.shape), (tokens * count, triton.cdiv(width, CHANNELS))
    launch_with_best_warps(_write, grid, WARPS, streams, x, gates, out, COUNT=count, WIDTH=width, BLOCK=CHANNELS)
    return out
