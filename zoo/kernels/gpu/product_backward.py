"""dx = dy @ weight for each group, with dy [P, N] and a stack [E, N, K] in any format.

One program owns a tile of dx within one group, and widens the weight as it reads it.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.groups import find_rows, stack
from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.matrix import layout, load_tile, pointers
from zoo.kernels.gpu.tiles import scalar_dots
from zoo.kernels.layout import Matrices
from zoo.kernels.quantized import parts


@triton.jit
def _pull_back(
    grad: tl.tensor, weight: tl.tensor, scales: tl.tensor, out: tl.tensor, counts: tl.tensor,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    GROUP_STRIDE: tl.constexpr, SCALE_STRIDE: tl.constexpr, FORMAT: tl.constexpr, STRIDES: tl.constexpr,
    SIDE: tl.constexpr, STEP: tl.constexpr, GROUP_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    group, row, live = find_rows(counts, tl.program_id(0), GROUPS, GROUP_BLOCK, SIDE)
    if group >= GROUPS:
        return
    rows, first, sums = row.to(tl.int64)[:, None], tl.program_id(1) * SIDE, tl.zeros((SIDE, SIDE), tl.float32)
    weight += group.to(tl.int64) * GROUP_STRIDE
    if scales is not None:
        scales += group.to(tl.int64) * SCALE_STRIDE
    for start in range(0, WIDTH, STEP):
        n = start + tl.arange(0, STEP)
        grads = tl.load(grad + rows * WIDTH + n[None, :], live[:, None] & (n < WIDTH)[None, :], 0.0)
        tile = load_tile(weight, scales, n.to(tl.int64), first, n < WIDTH, DEPTH, STRIDES, FORMAT, SIDE)
        sums = tl.dot(grads, tile.to(grads.dtype), sums, input_precision="ieee")
    k = first + tl.arange(0, SIDE)[None, :]
    tl.store(out + rows * DEPTH + k, sums, live[:, None] & (k < DEPTH))


def gradient_tile(grad: Tensor) -> tuple[int, int]:
    return (32, 16) if scalar_dots(grad) else (64, 32)


def input_gradient(grad: Tensor, weights: Matrices, counts: Tensor) -> Tensor:
    weight = stack(weights)
    groups, width, depth = weight.shape
    values, scales = parts(weight)
    rows, (side, step) = grad.shape[0], gradient_tile(grad)
    out = grad.new_empty(rows, depth)
    launch(
        _pull_back, (rows // side + min(groups, rows), triton.cdiv(depth, side)),
        grad, *pointers(weight), out, counts.contiguous(), GROUPS=groups, WIDTH=width, DEPTH=depth,
        GROUP_STRIDE=values.stride(0), SCALE_STRIDE=0 if scales is None else scales.stride(0), **layout(weight),
        SIDE=side, STEP=step, GROUP_BLOCK=triton.next_power_of_2(groups), num_warps=4, num_stages=3,
    )  # fmt: skip
    return out
