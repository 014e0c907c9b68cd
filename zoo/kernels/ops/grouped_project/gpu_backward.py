"""dx = dy @ weight and dweight = dy.T @ x for each group, with dy [P, N], x [P, K] and a stack [E, N, K].

One program of `_outer` owns a tile of one group's dweight and walks that group's rows, so there are no atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.devices import dtype_name
from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.product_backward import describe_share, gradient_tiles, input_gradient
from zoo.kernels.gpu.tiles import Tile
from zoo.kernels.gpu.tuning import run_fastest

__all__ = ["input_gradient", "weight_gradient"]


@triton.jit
def _outer(
    grad: tl.tensor, x: tl.tensor, out: tl.tensor, counts: tl.tensor,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, SIDE: tl.constexpr, STEP: tl.constexpr, GROUP_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    group, groups = tl.program_id(2), tl.arange(0, GROUP_BLOCK)
    n, k = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    begin = tl.sum(tl.load(counts + groups, groups < group, 0))
    end, sums = begin + tl.load(counts + group), tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(begin, end, STEP):
        rows = (start + tl.arange(0, STEP)).to(tl.int64)[:, None]
        grads = tl.load(grad + rows * WIDTH + n[None, :], (rows < end) & (n < WIDTH)[None, :], 0.0)
        inputs = tl.load(x + rows * DEPTH + k, (rows < end) & (k < DEPTH), 0.0)
        sums = tl.dot(tl.trans(grads), inputs, sums, input_precision="ieee")
    tl.store(out + (group.to(tl.int64) * WIDTH + n[:, None]) * DEPTH + k, sums, (n < WIDTH)[:, None] & (k < DEPTH))


def weight_gradient(grad: Tensor, x: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
    groups, width, depth = counts.shape[0], grad.shape[1], x.shape[1]
    x, counts = x.contiguous(), counts.contiguous()
    out = grad.new_empty(groups, width, depth, dtype=dtype)

    def run(tile: Tile) -> None:
        launch(
            _outer, (triton.cdiv(width, tile.rows), triton.cdiv(depth, tile.rows), groups),
            grad, x, out, counts, WIDTH=width, DEPTH=depth,
            SIDE=tile.rows, STEP=tile.step, GROUP_BLOCK=triton.next_power_of_2(groups), **tile.options(grad.device),
        )  # fmt: skip

    shape = f"{groups} x {width} x {depth}, {dtype_name(grad.dtype)}, {describe_share(grad.shape[0], groups)}"
    run_fastest("grouped_project backward, weights", shape, grad.device, gradient_tiles(grad), run)
    return out
