"""The backward pass of out = y * silu(gate), or of y alone, for x and gate [T, H] and weight [H].

    forward:   rstd = 1 / sqrt(mean(x^2) + eps)     x_hat = x * rstd     y = x_hat * (weight + OFFSET)
    backward:  dx_hat = dy * (weight + OFFSET)     dx = rstd * (dx_hat - x_hat * mean(dx_hat * x_hat))
               dweight = sum over rows of dy * x_hat     dgate = dout * y * silu'(gate)

One program owns ROWS rows, takes STEP of them at a time, and writes their partial sum of dweight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.ops.swiglu.gpu_backward import silu_and_slope

_ROWS = 16


@triton.jit(do_not_specialize=["rows"])
def _gradients(
    x: tl.tensor, weight: tl.tensor, gate: tl.tensor, grad_out: tl.tensor,
    grad_x: tl.tensor, weight_partials: tl.tensor, grad_gate: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    w = (tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + OFFSET)[None, :]
    dweight = tl.zeros((STEP, BLOCK), tl.float32)
    for start in range(0, ROWS, STEP):
        row = program * ROWS + start + tl.arange(0, STEP)[:, None]
        offsets = row * WIDTH + columns[None, :]
        mask = (row < rows) & (columns < WIDTH)[None, :]
        values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        # Rows past the end get 1, or with eps = 0 they would add NaN to dweight.
        rstd = tl.rsqrt(tl.where(row < rows, tl.sum(values * values, 1)[:, None] / WIDTH + eps, 1.0))
        x_hat = values * rstd
        dy = tl.load(grad_out + offsets, mask, 0.0).to(tl.float32)
        if gate is not None:
            silu, slope = silu_and_slope(tl.load(gate + offsets, mask, 0.0).to(tl.float32))
            tl.store(grad_gate + offsets, dy * x_hat * w * slope, mask)
            dy *= silu
        dweight += dy * x_hat
        dx_hat = dy * w
        tl.store(grad_x + offsets, (dx_hat - x_hat * (tl.sum(dx_hat * x_hat, 1) / WIDTH)[:, None]) * rstd, mask)
    tl.store(weight_partials + program * WIDTH + columns, tl.sum(dweight, 0), columns < WIDTH)


def gradients(
    x: Tensor, weight: Tensor, gate: Tensor | None, grad_out: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    rows, width = x.shape
    grad_x = x.new_empty(x.shape)
    grad_gate = None if gate is None else x.new_empty(x.shape)
    programs = triton.cdiv(rows, _ROWS)
    weight_partials = x.new_empty(programs, width, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    launch_with_best_warps(
        _gradients, (programs,), 8,
        x.contiguous(), weight.contiguous(), None if gate is None else gate.contiguous(), grad_out,
        grad_x, weight_partials, grad_gate, rows, eps,
        WIDTH=width, OFFSET=float(zero_centered), ROWS=_ROWS, STEP=max(1, min(_ROWS, 2048 // block)), BLOCK=block,
    )  # fmt: skip
    return grad_x, weight_partials.sum(0), grad_gate
