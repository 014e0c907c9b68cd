"""How a program finds its rows, when consecutive groups of rows each have their own matrix of a stack."""

import triton
import triton.language as tl

from zoo.errors import KernelError
from zoo.kernels.layout import Matrices
from zoo.kernels.quantized import Matrix


@triton.jit
def find_rows(
    counts: tl.tensor, tile: tl.tensor, GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The group that a tile belongs to (GROUPS or more if none), its rows, and which of them exist."""
    groups = tl.arange(0, GROUP_BLOCK)
    sizes = tl.load(counts + groups, groups < GROUPS, 0)
    tiles = (sizes + ROWS - 1) // ROWS
    before = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(before.to(tl.int32))
    row = (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    return group, tl.sum(tl.where(before, sizes, 0)) + row, row < tl.load(counts + group, group < GROUPS, 0)


def stack(weights: Matrices) -> Matrix:
    if not isinstance(weights, Matrix):
        raise KernelError("the triton kernels take stacked experts; load the model with device= set")
    return weights
