"""The gradients of `stream_norm`, as `op.py` gives them, for streams [T, C, H].

One program owns one stream of `_TOKENS` tokens, and writes their partial sum of dweight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps

_TOKENS = 16


@triton.jit(do_not_specialize=["tokens"])
def _gradients(
    streams: tl.tensor, weight: tl.tensor, grad_out: tl.tensor, grad_streams: tl.tensor, weight_partials: tl.tensor,
    tokens: tl.tensor, eps: tl.tensor, scale: tl.tensor,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    block, stream = tl.program_id(0), tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gain = tl.load(weight + stream * WIDTH + columns, mask, 0.0).to(tl.float32) + 1
    dweight = tl.zeros((BLOCK,), tl.float32)
    for token in range(block * TOKENS, tl.minimum(tokens, (block + 1) * TOKENS)):
        offsets = (token * COUNT + stream) * WIDTH + columns
        x = tl.load(streams + offsets, mask, 0.0).to(tl.float32)
        rstd = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x_hat, dy = x * rstd, tl.load(grad_out + offsets, mask, 0.0).to(tl.float32) * scale
        dweight += dy * x_hat
        dx_hat = dy * gain
        tl.store(grad_streams + offsets, (dx_hat - x_hat * (tl.sum(dx_hat * x_hat) / WIDTH)) * rstd, mask)
    tl.store(weight_partials + (block * COUNT + stream) * WIDTH + columns, dweight, mask)


def gradients(streams: Tensor, weight: Tensor, grad_out: Tensor, eps: float, scale: float) -> tuple[Tensor, Tensor]:
    tokens, count, width = streams.shape
    grad_streams, blocks = streams.new_empty(streams.shape), triton.cdiv(tokens, _TOKENS)
    weight_partials = streams.new_empty(blocks, count * width, dtype=torch.float32)
    launch_with_best_warps(
        _gradients, (blocks, count), 8, streams, weight, grad_out, grad_streams, weight_partials, tokens, eps, scale,
        COUNT=count, WIDTH=width, TOKENS=_TOKENS, BLOCK=triton.next_power_of_2(width),
    )  # fmt: skip
    return grad_streams, weight_partials.sum(0)
