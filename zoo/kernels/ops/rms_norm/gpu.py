"""out = x / sqrt(mean(x^2) + eps) * (weight + OFFSET), times silu(gate) if there is a gate.

x, gate and out are [T, H], and weight is [H]. OFFSET is 1 for a zero-centred weight, and otherwise 0.
One program owns ROWS rows.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.layout import unit_stride
from zoo.kernels.ops.swiglu.gpu import gate_values


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, gate: tl.tensor, out: tl.tensor, stride: tl.tensor, eps: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (columns < WIDTH)
    values = tl.load(x + row * stride + columns, mask, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    values *= tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + OFFSET
    if gate is not None:
        values = gate_values(tl.load(gate + row * WIDTH + columns, mask, 0.0).to(tl.float32), values)
    tl.store(out + row * WIDTH + columns, values, mask)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False, gate: Tensor | None = None
) -> Tensor:
    x = unit_stride(x)
    rows, width = x.shape
    out = x.new_empty(rows, width)
    block = triton.next_power_of_2(width)
    # A warp takes at least 256 values, so that each thread has the eight that make a 16-byte load in 16 bits.
    program_rows = max(1, 256 // block)
    warps = min(8, program_rows * block // 256)
    launch_with_best_warps(
        _rms_norm, (triton.cdiv(rows, program_rows),), warps,
        x, weight.contiguous(), None if gate is None else gate.contiguous(), out, x.stride(0), eps, rows,
        WIDTH=width, OFFSET=float(zero_centered), ROWS=program_rows, BLOCK=block,
    )  # fmt: skip
    return out
