"""out[t] = x[t] / sqrt(mean(x[t]^2) + eps) * weight, for x of [T, H]. One program owns one row."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.layout import unit_stride
from zoo.kernels.ops.swiglu.gpu import gate_values


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, gate: tl.tensor, out: tl.tensor, stride: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, OFFSET: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values *= tl.load(weight + columns, inside, 0.0).to(tl.float32) + OFFSET
    if gate is not None:
        values = gate_values(tl.load(gate + row * WIDTH + columns, inside, 0.0).to(tl.float32), values)
    tl.store(out + row * WIDTH + columns, values, inside)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False, gate: Tensor | None = None
) -> Tensor:
    x = unit_stride(x)
    rows, width = x.shape
    out, block = x.new_empty(rows, width), triton.next_power_of_2(width)
    launch(
        _rms_norm, (rows,), x, weight.contiguous(), None if gate is None else gate.contiguous(), out, x.stride(0), eps,
        WIDTH=width, OFFSET=float(zero_centered), BLOCK=block,
        num_warps=min(8, max(1, block // 256)),  # Eight values a thread make a 16-byte load.
    )  # fmt: skip
    return out
