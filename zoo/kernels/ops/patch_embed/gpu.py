"""out = patches @ weight.T + bias, for patches [N, K] and weight [H, K]. One program owns one tile of the output.

Neighbouring programs share their patches, and the whole weight (3 MB) stays in the L2 cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.tiles import scalar_dots


@triton.jit(do_not_specialize=["count"])
def _patch_embed(
    patches: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, SIDE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(WIDTH, SIDE)
    rows = (tl.program_id(0) // across).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    columns = tl.program_id(0) % across * SIDE + tl.arange(0, SIDE)[None, :]
    sums = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)
        x = tl.load(patches + rows * DEPTH + k[None, :], (rows < count) & (k[None, :] < DEPTH), 0.0)
        w = tl.load(weight + columns * DEPTH + k[:, None], (columns < WIDTH) & (k[:, None] < DEPTH), 0.0)
        sums = tl.dot(x, w.to(x.dtype), sums, input_precision="ieee")
    sums += tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, sums, (rows < count) & (columns < WIDTH))


def patch_embed(patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    (count, depth), width = patches.shape, weight.shape[0]
    out = patches.new_empty(count, width)
    # Three stages of 128 x 32 take 48 kB, which every card has.
    side, step = (64, 16) if scalar_dots(patches) else (128, 32)
    launch(
        _patch_embed, (triton.cdiv(count, side) * triton.cdiv(width, side),),
        patches.contiguous(), weight.contiguous(), bias.contiguous(), out, count,
        WIDTH=width, DEPTH=depth, SIDE=side, STEP=step, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out
