"""The gradients of n * weight * silu(gate), with n = x * r and r = 1 / sqrt(mean(x^2) + eps), for x of [T, H].

dx = r (dn - n mean(dn n)). One program owns `_ROWS` rows, several at once if they are short, and leaves their share of
the weight's gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.ops.swiglu.gpu_backward import silu_and_slope

_ROWS = 16


@triton.jit(do_not_specialize=["rows"])
def _gradients(
    x: tl.tensor, weight: tl.tensor, gate: tl.tensor, grad: tl.tensor,
    of_x: tl.tensor, of_weight: tl.tensor, of_gate: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    factor = (tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + OFFSET)[None, :]
    share = tl.zeros((STEP, BLOCK), tl.float32)
    for start in range(0, ROWS, STEP):
        row = program * ROWS + start + tl.arange(0, STEP)[:, None]
        place, inside = row * WIDTH + columns[None, :], (row < rows) & (columns < WIDTH)[None, :]
        values = tl.load(x + place, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.where(row < rows, tl.sum(values * values, 1)[:, None] / WIDTH + eps, 1.0))
        normal, incoming = values * scale, tl.load(grad + place, inside, 0.0).to(tl.float32)
        if gate is not None:
            value, slope = silu_and_slope(tl.load(gate + place, inside, 0.0).to(tl.float32))
            tl.store(of_gate + place, incoming * normal * factor * slope, inside)
            incoming *= value
        share += incoming * normal
        incoming *= factor
        tl.store(of_x + place, (incoming - normal * (tl.sum(incoming * normal, 1) / WIDTH)[:, None]) * scale, inside)
    tl.store(of_weight + program * WIDTH + columns, tl.sum(share, 0), columns < WIDTH)


def gradients(
    x: Tensor, weight: Tensor, gate: Tensor | None, grad: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    (rows, width), of_x, of_gate = x.shape, x.new_empty(x.shape), None if gate is None else x.new_empty(x.shape)
    shares, block = x.new_empty(triton.cdiv(rows, _ROWS), width, dtype=torch.float32), triton.next_power_of_2(width)
    launch(
        _gradients, (shares.shape[0],),
        x.contiguous(), weight.contiguous(), None if gate is None else gate.contiguous(), grad,
        of_x, shares, of_gate, rows, eps,
        WIDTH=width, OFFSET=float(zero_centered), ROWS=_ROWS, STEP=max(1, min(_ROWS, 2048 // block)), BLOCK=block,
        num_warps=8,
    )  # fmt: skip
    return of_x, shares.sum(0), of_gate
