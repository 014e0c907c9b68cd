"""out[t] = x[t] / sqrt(mean(x[t]^2) + eps) * weight, for x of [T, H]. One program owns ROWS rows."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.layout import unit_stride
from zoo.kernels.ops.swiglu.gpu import gate_values


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, gate: tl.tensor, out: tl.tensor, stride: tl.tensor, eps: tl.tensor,
    count: tl.tensor, WIDTH: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (row < count) & (columns < WIDTH)
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    values *= tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + OFFSET
    if gate is not None:
        values = gate_values(tl.load(gate + row * WIDTH + columns, inside, 0.0).to(tl.float32), values)
    tl.store(out + row * WIDTH + columns, values, inside)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False, gate: Tensor | None = None
) -> Tensor:
    x = unit_stride(x)
    rows, width = x.shape
    out, block = x.new_empty(rows, width), triton.next_power_of_2(width)
    each = max(1, 256 // block)  # With the warps below, eight values a thread, which make a 16-byte load.
    launch(
        _rms_norm, (triton.cdiv(rows, each),),
        x, weight.contiguous(), None if gate is None else gate.contiguous(), out, x.stride(0), eps, rows,
        WIDTH=width, OFFSET=float(zero_centered), ROWS=each, BLOCK=block, num_warps=min(8, each * block // 256),
    )  # fmt: skip
    return out
