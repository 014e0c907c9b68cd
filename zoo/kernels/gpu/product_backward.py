"""dx = dy @ weight for each group, with dy [P, N] and a stack [E, N, K] in any format.

One program owns a tile of dx within one group, and widens the weight as it reads it.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.devices import dtype_name
from zoo.kernels.gpu.groups import find_rows, stack
from zoo.kernels.gpu.launch import card, launch
from zoo.kernels.gpu.matrix import layout, load_tile, pointers, storage_name
from zoo.kernels.gpu.tiles import Tile, scalar_dots
from zoo.kernels.gpu.tuning import describe_size, run_fastest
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
        tile = load_tile(weight, scales, n.to(tl.int64), first, n < WIDTH, DEPTH, STRIDES, FORMAT, SIDE, grads.dtype)
        sums = tl.dot(grads, tile, sums, input_precision="ieee")
    k = first + tl.arange(0, SIDE)[None, :]
    tl.store(out + rows * DEPTH + k, sums, live[:, None] & (k < DEPTH))


def gradient_tiles(grad: Tensor) -> list[Tile]:
    """Squares, whose side is `rows`."""
    if scalar_dots(grad):
        return [Tile(32, 32, 4, 3, 16)]
    return [Tile(64, 64, 4, 3, 32), Tile(128, 128, 8, 3 if card(grad.device).nvidia else 2, 32)]


def describe_share(rows: int, groups: int) -> str:
    return describe_size(triton.cdiv(rows, groups), (64, 512), "rows")


def input_gradient(grad: Tensor, weights: Matrices, counts: Tensor) -> Tensor:
    weight = stack(weights)
    groups, width, depth = weight.shape
    values, scales = parts(weight)
    rows = grad.shape[0]

    def run(tile: Tile) -> Tensor:
        out = grad.new_empty(rows, depth)
        launch(
            _pull_back, (rows // tile.rows + min(groups, rows), triton.cdiv(depth, tile.rows)),
            grad, *pointers(weight), out, counts.contiguous(), GROUPS=groups, WIDTH=width, DEPTH=depth,
            GROUP_STRIDE=values.stride(0), SCALE_STRIDE=0 if scales is None else scales.stride(0), **layout(weight),
            SIDE=tile.rows, STEP=tile.step, GROUP_BLOCK=triton.next_power_of_2(groups), **tile.options(grad.device),
        )  # fmt: skip
        return out

    sizes = f"{groups} x {width} x {depth} {storage_name(weight)} by {dtype_name(grad.dtype)}"
    shape = f"{sizes}, {describe_share(rows, groups)}"
    return run_fastest("grouped_project backward, inputs", shape, grad.device, gradient_tiles(grad), run)
