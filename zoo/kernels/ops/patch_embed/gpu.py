"""out [N, H] = patches @ weight.T + bias, for patches [N, K] and the weight flattened to [H, K].

One program owns a SIDE x SIDE tile of the output, and takes STEP of K at a time. Tiles are numbered row by row, so
neighbouring programs read the same patches. The weight, about 3 MB in the published models, fits in the L2 cache.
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
    column_tiles = tl.cdiv(WIDTH, SIDE)
    rows = (tl.program_id(0) // column_tiles).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    columns = tl.program_id(0) % column_tiles * SIDE + tl.arange(0, SIDE)[None, :]
    acc = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)
        x = tl.load(patches + rows * DEPTH + k[None, :], (rows < count) & (k[None, :] < DEPTH), 0.0)
        w = tl.load(weight + columns * DEPTH + k[:, None], (columns < WIDTH) & (k[:, None] < DEPTH), 0.0)
        acc = tl.dot(x, w.to(x.dtype), acc, input_precision="ieee")
    acc += tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, acc, (rows < count) & (columns < WIDTH))


def patch_embed(patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    count, depth = patches.shape
    width = weight.shape[0]
    out = patches.new_empty(count, width)
    # Three stages of two 128 x 32 tiles take 48 kB of shared memory, which every GPU has.
    side, step = (64, 16) if scalar_dots(patches) else (128, 32)
    launch(
        _patch_embed, (triton.cdiv(count, side) * triton.cdiv(width, side),),
        patches.contiguous(), weight.contiguous(), bias.contiguous(), out, count,
        WIDTH=width, DEPTH=depth, SIDE=side, STEP=step, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out
