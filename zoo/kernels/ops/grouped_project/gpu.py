"""Consecutive groups of rows of x [P, K], each times its own matrix of a stack [E, N, K].

One program owns ROWS rows of one group and COLUMNS outputs. The grid is sized for the worst case, and each program
finds its group from the counts, or finds that it has none, so nothing is read back to the host.

For `experts`, the rows are (token, slot) pairs that are read and written through `order`, and the epilogue adds LoRA's
term and applies SwiGLU to two stacks.
"""

import functools
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu import product_tiles
from zoo.kernels.gpu.groups import add_expert_terms, find_rows, matrices_of, stack, stack_arguments, term_arguments
from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.product import multiply_rows
from zoo.kernels.gpu.product_tiles import Product
from zoo.kernels.gpu.tiles import MIN_DOT, Tile
from zoo.kernels.gpu.tuning import describe_size, run_fastest, size_class
from zoo.kernels.layout import Matrices
from zoo.kernels.ops.swiglu.gpu import gate_values
from zoo.kernels.quantized import Matrix
from zoo.kernels.terms import Factors

SHARE_CLASSES = (16, 64)  # of the rows that a group has on average


@triton.jit
def _multiply(
    x: tl.tensor, weights: tl.tensor, scales: tl.tensor, out: tl.tensor, order: tl.tensor, counts: tl.tensor,
    narrow: tl.tensor, factor: tl.tensor,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    EXPERT_STRIDES: tl.constexpr, FORMAT: tl.constexpr, STRIDES: tl.constexpr, RANK: tl.constexpr, ALPHA: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, EXPERT_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    expert, row, live_rows = find_rows(counts, tl.program_id(0) // across, EXPERTS, EXPERT_BLOCK, ROWS)
    if expert >= EXPERTS:
        return
    pair = (row if order is None else tl.load(order + row, live_rows, 0)).to(tl.int64)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    live = columns < WIDTH
    its_weights, its_scales = matrices_of(weights, scales, expert, EXPERT_STRIDES)
    sums, up_sums = multiply_rows(
        x, None, pair // PAIRS_PER_ROW, live_rows, its_weights, its_scales, columns, live, 0, DEPTH,
        DEPTH, STRIDES, FORMAT, STEP,
    )  # fmt: skip
    if narrow is not None:
        sums, up_sums = add_expert_terms(
            sums, up_sums, narrow, factor, expert, pair, live_rows, columns, len(weights), WIDTH, RANK, ALPHA
        )
    if len(weights) == 2:
        sums = gate_values(sums, up_sums)
    tl.store(out + pair[None, :] * WIDTH + columns[:, None], sums, live_rows[None, :] & live[:, None])


@functools.cache
def _candidates(product: Product, share: float) -> Sequence[Tile]:
    if share > MIN_DOT:
        return product_tiles.for_many_rows(product, share)
    if product.scalar:
        return [product.fit(Tile(MIN_DOT, 32, 4, 3, 32))]
    step = (256 if product.quantized else 128) // product.matrices
    tiles = Tile(MIN_DOT, 64, 4, 4, step), Tile(MIN_DOT, 32, 2, 3, step), Tile(32, 128 // product.matrices, 4, 3, 64)
    return product_tiles.distinct(*map(product.fit, tiles))


def product(
    x: Tensor, stacks: Sequence[Matrix], counts: Tensor, order: Tensor | None = None, factors: Factors | None = None
) -> Tensor:
    """With two `stacks`, their SwiGLU. With `order`, the rows are those pairs, of which each row of x has some."""
    experts, width, depth = stacks[0].shape
    pairs = x.shape[0] if order is None else order.shape[0]
    narrow = product(x, [factors.A], counts, order) if factors else None
    tensors, constants = stack_arguments(stacks)
    terms, ranks = term_arguments(narrow, factors)

    def run(counts: Tensor, tile: Tile) -> Tensor:
        out = x.new_empty(pairs, width)
        tiles = pairs // tile.rows + min(experts, pairs)
        launch(
            _multiply, (tiles * triton.cdiv(width, tile.columns),), x, *tensors, out, order, counts, *terms,
            EXPERTS=experts, WIDTH=width, DEPTH=depth, PAIRS_PER_ROW=pairs // x.shape[0], **constants, **ranks,
            ROWS=tile.rows, COLUMNS=tile.columns, STEP=tile.step, EXPERT_BLOCK=triton.next_power_of_2(experts),
            **tile.options(x.device),
        )  # fmt: skip
        return out

    def rehearsal() -> functools.partial[Tensor]:
        """With the rows spread evenly, since those of a warm-up may all have gone to the same few experts."""
        even = counts.new_full((experts,), pairs // experts)
        even[: pairs % experts] += 1
        return functools.partial(run, even)

    sizes, share = Product.of(x, stacks[0], width, len(stacks) == 2), triton.cdiv(pairs, experts)
    transposed = ", transposed" * (constants["STRIDES"][1] != 1)
    shape = f"{experts} x {sizes}{transposed}{', LoRA' * bool(factors)}, {describe_size(share, SHARE_CLASSES, 'rows')}"
    candidates = _candidates(sizes, size_class(share, SHARE_CLASSES))
    return run_fastest("grouped_project", shape, x.device, candidates, functools.partial(run, counts), rehearsal)


def grouped_project(x: Tensor, weights: Matrices, counts: Tensor) -> Tensor:
    if not x.shape[0]:
        return x.new_empty(0, stack(weights).shape[1])
    return product(x.contiguous(), [stack(weights)], counts.contiguous())
