"""out[t] = x[t] / sqrt(mean(x[t]^2) + eps) * weight, for x of [T, H]. One program owns one row."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.layout import unit_stride


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + columns, values * scale * tl.load(weight + columns, inside).to(tl.float32), inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = unit_stride(x)
    rows, width = x.shape
    out, block = x.new_empty(rows, width), triton.next_power_of_2(width)
    warps = min(8, max(1, block // 256))  # Eight values a thread make a 16-byte load.
    launch(_rms_norm, (rows,), x, weight.contiguous(), out, x.stride(0), eps, WIDTH=width, BLOCK=block, num_warps=warps)
    return out
