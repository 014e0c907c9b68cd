"""Routed SwiGLU experts for a few tokens, in two launches. Each token reads its own experts, on the scalar units.

One program of `_expand` owns COLUMNS channels of one (token, slot) pair: silu(gate(x)) * up(x), where x may be
RMS-normalised on the way. One program of `_contract` owns COLUMNS outputs of one token, and sums share * down(hidden)
over the token's slots. A shared expert of the same shape is one more slot, whose share is sigmoid(`shared_gate`).
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu import product_tiles
from zoo.kernels.gpu.groups import add_expert_terms, matrices_of, stack_arguments, term_arguments
from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.matrix import tuples_of_pointers
from zoo.kernels.gpu.product import accumulate_row, multiply_row
from zoo.kernels.gpu.product_tiles import Product
from zoo.kernels.gpu.tiles import Tile
from zoo.kernels.gpu.tuning import describe_size, run_fastest
from zoo.kernels.ops.swiglu.gpu import gate_values, sigmoid
from zoo.kernels.quantized import Matrix
from zoo.kernels.terms import Factors, Norm


@triton.jit
def _either(condition: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.where(condition, first[0], second[0]), tl.where(condition, first[1], second[1])


@triton.jit
def _expand(
    x: tl.tensor, norm: tl.tensor, eps: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    shared_weights: tl.tensor, shared_scales: tl.tensor, chosen: tl.tensor, out: tl.tensor,
    narrow: tl.tensor, factor: tl.tensor,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    EXPERT_STRIDES: tl.constexpr, FORMAT: tl.constexpr, STRIDES: tl.constexpr, RANK: tl.constexpr, ALPHA: tl.constexpr,
    OFFSET: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    pair = tl.program_id(1).to(tl.int64)
    is_routed = pair % SLOTS < TOP_K
    expert = tl.load(chosen + pair // SLOTS * TOP_K + pair % SLOTS, is_routed, 0)
    routed, routed_scales = matrices_of(weights, scales, expert, EXPERT_STRIDES)
    its_weights = routed if shared_weights is None else _either(is_routed, routed, shared_weights)
    its_scales = routed_scales if shared_scales is None else _either(is_routed, routed_scales, shared_scales)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums, up_sums = multiply_row(
        x + pair // PAIRS_PER_ROW * DEPTH, norm, eps, OFFSET, its_weights, its_scales, columns, columns < WIDTH,
        DEPTH, STRIDES, FORMAT, STEP, RUN, STAGES,
    )  # fmt: skip
    if narrow is not None:
        pairs = pair + tl.zeros((1,), tl.int64)
        sums, up_sums = add_expert_terms(
            sums, up_sums, narrow, factor, expert, pairs, pairs >= 0, columns, len(weights), WIDTH, RANK, ALPHA
        )
    if len(weights) == 2:
        sums = gate_values(sums, up_sums)
    tl.store(out + pair * WIDTH + columns[:, None], sums, (columns < WIDTH)[:, None])


@triton.jit
def _contract(
    hidden: tl.tensor, weights: tl.tensor, scales: tl.tensor, shared_weights: tl.tensor, shared_scales: tl.tensor,
    chosen: tl.tensor, shares: tl.tensor, shared: tl.tensor, shared_gate: tl.tensor, residual: tl.tensor,
    out: tl.tensor, narrow: tl.tensor, factor: tl.tensor,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    EXPERT_STRIDES: tl.constexpr, FORMAT: tl.constexpr, STRIDES: tl.constexpr, RANK: tl.constexpr, ALPHA: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    live = columns < WIDTH
    if shared_gate is not None:
        shared_share = sigmoid(tl.load(shared_gate + token).to(tl.float32))
    # All slots add to the same partial sums, so no slot's loads wait for a reduction of the one before.
    sums = tl.zeros((COLUMNS, STEP // RUN), tl.float32)
    for slot in tl.range(0, TOP_K, num_stages=STAGES + 1 if STAGES > 1 else 1):
        routed, routed_scales = matrices_of(weights, scales, tl.load(chosen + token * TOP_K + slot), EXPERT_STRIDES)
        sums = accumulate_row(
            sums, sums, hidden + (token * SLOTS + slot) * DEPTH, tl.load(shares + token * TOP_K + slot), None, 0,
            routed, routed_scales, columns, live, DEPTH, STRIDES, FORMAT, STEP, STAGES,
        )[0]  # fmt: skip
    if shared_weights is not None:
        sums = accumulate_row(
            sums, sums, hidden + (token * SLOTS + TOP_K) * DEPTH, shared_share, None, 0,
            shared_weights, shared_scales, columns, live, DEPTH, STRIDES, FORMAT, STEP, STAGES,
        )[0]  # fmt: skip
    total = tl.sum(sums, 1)[:, None]
    if narrow is not None:
        for slot in range(TOP_K):
            pair = token * TOP_K + slot
            pairs, zeros = pair + tl.zeros((1,), tl.int64), tl.zeros_like(total)
            term = add_expert_terms(
                zeros, zeros, narrow, factor, tl.load(chosen + pair), pairs, pairs >= 0, columns, 1, WIDTH, RANK, ALPHA
            )[0]
            total += tl.load(shares + pair) * term
    places, mask = token * WIDTH + columns[:, None], live[:, None]
    if shared is not None:
        total += shared_share * tl.load(shared + places, mask, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + places, mask, 0.0).to(tl.float32)
    tl.store(out + places, total, mask)


@functools.cache
def _candidates(product: Product, repeats: int, transposed: bool, least_stages: int) -> Sequence[Tile]:
    if transposed:  # The runs in memory go along the outputs.
        widths = (16, 32) if repeats * product.outputs >= 16 * product.card.multiprocessors else (8, 16, 32)
        return [product.fit(Tile(1, columns, 4, 1, 2048 // columns)) for columns in widths]
    first, *others = product_tiles.for_one_row(product, repeats)
    pipelined = product.fit(replace(first, stages=max(first.stages, least_stages)))
    return product_tiles.distinct(pipelined, first, *others)


def expand(
    x: Tensor, stacks: Sequence[Matrix], chosen: Tensor,
    norm: Norm | None = None, shared: Sequence[Matrix] = (), factors: Factors | None = None,
) -> Tensor:  # fmt: skip
    """A row for each (token, slot) pair: the product with one stack, or the SwiGLU of two.

    x has a row for each token, or for each pair.
    """
    _, width, depth = stacks[0].shape
    tokens, top_k = chosen.shape
    slots = top_k + bool(shared)
    narrow = expand(x, [factors.A], chosen, norm) if factors else None
    tensors, constants = stack_arguments(stacks)
    terms, ranks = term_arguments(narrow, factors)
    sizes, transposed = Product.of(x, stacks[0], width, len(stacks) == 2), constants["STRIDES"][1] != 1

    def run(tile: Tile) -> Tensor:
        out = x.new_empty(tokens * slots, width)
        launch(
            _expand, (triton.cdiv(width, tile.columns), tokens * slots),
            x, norm and norm.weight.contiguous(), norm and norm.eps, *tensors,
            *(tuples_of_pointers(shared) if shared else (None, None)), chosen, out, *terms,
            TOP_K=top_k, SLOTS=slots, PAIRS_PER_ROW=tokens * slots // x.shape[0], WIDTH=width, DEPTH=depth,
            **constants, **ranks, OFFSET=float(bool(norm and norm.zero_centered)),
            COLUMNS=tile.columns, STEP=tile.step, RUN=1 if transposed else sizes.run, STAGES=tile.stages,
            **tile.options(x.device),
        )  # fmt: skip
        return out

    shape = f"{slots} x {sizes}{', transposed' * transposed}{', norm' * bool(norm)}{', LoRA' * bool(factors)}"
    shape += f", {describe_size(tokens, (1,), 'tokens')}"
    return run_fastest(
        "experts by token, first product", shape, x.device, _candidates(sizes, slots, transposed, 1), run
    )


def contract(
    hidden: Tensor, down: Matrix, shares: Tensor, chosen: Tensor, added: Sequence[Tensor | None],
    shared: Sequence[Matrix] = (), factors: Factors | None = None,
) -> Tensor:  # fmt: skip
    """Each token's sum over its rows of `hidden`. `added` is the op's `shared`, `shared_gate` and `residual`."""
    _, width, depth = down.shape
    tokens, top_k = chosen.shape
    narrow = expand(hidden, [factors.A], chosen) if factors else None
    tensors, constants = stack_arguments([down])
    terms, ranks = term_arguments(narrow, factors)
    sizes, transposed = Product.of(hidden, down, width, False), constants["STRIDES"][1] != 1

    def run(tile: Tile) -> Tensor:
        out = hidden.new_empty(tokens, width)
        launch(
            _contract, (triton.cdiv(width, tile.columns), tokens),
            hidden, *tensors, *(tuples_of_pointers(shared) if shared else (None, None)), chosen, shares, *added, out,
            *terms, TOP_K=top_k, SLOTS=top_k + bool(shared), WIDTH=width, DEPTH=depth, **constants, **ranks,
            COLUMNS=tile.columns, STEP=tile.step, RUN=1 if transposed else sizes.run, STAGES=tile.stages,
            **tile.options(hidden.device),
        )  # fmt: skip
        return out

    shape = f"{top_k + bool(shared)} x {sizes}{', transposed' * transposed}{', LoRA' * bool(factors)}"
    shape += f", {describe_size(tokens, (1,), 'tokens')}"
    candidates = _candidates(sizes, 1, transposed, 3)
    return run_fastest("experts by token, second product", shape, hidden.device, candidates, run)
