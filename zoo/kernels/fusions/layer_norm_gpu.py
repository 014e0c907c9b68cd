"""out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, for x [T, H]. One program owns one row."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps


@triton.jit
def _layer_norm(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    places, mask = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    values = tl.load(x + places, mask, 0.0).to(tl.float32)
    centred = tl.where(mask, values - tl.sum(values) / WIDTH, 0.0)
    normalised = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    scaled = normalised * tl.load(weight + columns, mask, 0.0).to(tl.float32)
    tl.store(out + places, scaled + tl.load(bias + columns, mask, 0.0).to(tl.float32), mask)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    rows, width = x.shape
    out, block = x.new_empty(rows, width), triton.next_power_of_2(width)
    launch_with_best_warps(
        _layer_norm, (rows,), min(8, max(1, block // 512)),
        x.contiguous(), weight.contiguous(), bias.contiguous(), out, eps, WIDTH=width, BLOCK=block,
    )  # fmt: skip
    return out
