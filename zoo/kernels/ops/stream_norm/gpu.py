"""out = x / sqrt(mean(x^2) + eps) * (1 + weight) * scale, for x and out [T, C, H] and weight [C, H].

One program owns one stream of one token.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps


@triton.jit
def _normalise(
    streams: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.tensor, scale: tl.tensor,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    x = tl.load(streams + row * WIDTH + columns, mask, 0.0).to(tl.float32)
    x *= scale * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    x *= tl.load(weight + row % COUNT * WIDTH + columns, mask, 0.0).to(tl.float32) + 1
    tl.store(out + row * WIDTH + columns, x, mask)


def stream_norm(streams: Tensor, weight: Tensor, eps: float, scale: float) -> Tensor:
    tokens, count, width = streams.shape
    out, block = streams.new_empty(streams.shape), triton.next_power_of_2(width)
    launch_with_best_warps(
        _normalise, (tokens * count,), min(8, max(1, block // 256)), streams, weight, out, eps, scale,
        COUNT=count, WIDTH=width, BLOCK=block,
    )  # fmt: skip
    return out
