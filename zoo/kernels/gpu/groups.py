"""How a program finds its rows and its matrices, when each group of rows has its own matrix of a stack."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.gpu.matrix import layout, tuples_of_pointers
from zoo.kernels.gpu.product import low_rank_term
from zoo.kernels.layout import Matrices
from zoo.kernels.quantized import Matrix, parts
from zoo.kernels.terms import Factors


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


@triton.jit
def _advance(pointers: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return (pointers[0] + offset,) if len(pointers) == 1 else (pointers[0] + offset, pointers[1] + offset)


@triton.jit
def matrices_of(
    weights: tl.tensor, scales: tl.tensor, expert: tl.tensor, EXPERT_STRIDES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One expert's part of the tuples that `product.py` takes. Plain weights stand in for the scales that they lack."""
    its_weights = _advance(weights, expert.to(tl.int64) * EXPERT_STRIDES[0])
    return its_weights, its_weights if scales is None else _advance(scales, expert.to(tl.int64) * EXPERT_STRIDES[1])


@triton.jit
def add_expert_terms(
    sums: tl.tensor, up_sums: tl.tensor, narrow: tl.tensor, factor: tl.tensor, expert: tl.tensor,
    pairs: tl.tensor, live_pairs: tl.tensor, columns: tl.tensor,
    MATRICES: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, ALPHA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Add LoRA's terms, from A x in `narrow` [pairs, RANK] and B in `factor` [E, MATRICES * WIDTH, RANK]."""
    narrow += pairs * RANK
    factor += (expert.to(tl.int64) * MATRICES * WIDTH + columns) * RANK
    sums += ALPHA * low_rank_term(narrow, live_pairs, factor, columns < WIDTH, RANK, RANK)
    if MATRICES == 2:
        up_sums += ALPHA * low_rank_term(narrow, live_pairs, factor + WIDTH * RANK, columns < WIDTH, RANK, RANK)
    return sums, up_sums


def term_arguments(narrow: Tensor | None, factors: Factors | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The tensors and the constants for `add_expert_terms`."""
    if factors is None:
        return (None, None), {"RANK": 0, "ALPHA": 0.0}
    return (narrow, factors.B.contiguous()), {"RANK": factors.B.shape[2], "ALPHA": float(factors.scale)}


def stack_arguments(stacks: Sequence[Matrix]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The tensors and the constants for `matrices_of`, from one stack or from those of gate and up."""
    strides = {tuple(part.stride() for part in parts(matrix) if part is not None) for matrix in stacks}
    if len(strides) > 1:
        raise KernelError("the triton kernels need gate and up to lie alike in memory")
    return tuples_of_pointers(stacks), {"EXPERT_STRIDES": tuple(each[0] for each in strides.pop()), **layout(stacks[0])}


def stack(weights: Matrices) -> Matrix:
    if not isinstance(weights, Matrix):
        raise KernelError("the triton kernels take stacked experts; load the model with device= set")
    return weights
