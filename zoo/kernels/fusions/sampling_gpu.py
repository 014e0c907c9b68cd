"""`choose_tokens` in at most four launches, none of which walks the whole vocabulary in one program.

One program of `_scan` owns BLOCK logits of one row, and finds their maximum and their 64 highest scores. From those,
one program of `_threshold` finds what a row's top_k and top_p keep. `_sum_weights` adds up what is kept in each block.
One program of `_choose` then draws a row's block, and the token within it. Greedy rows need only `_scan` and this.

A top_k above 64, or a top_p with no top_k, needs the whole vocabulary in order. PyTorch then finds the threshold.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.fusions import sampling
from zoo.kernels.gpu.launch import launch
from zoo.kernels.layout import unit_stride

_BLOCK = 4096
_RANKED = tl.constexpr(sampling.MOST_RANKED_WITHOUT_SORT)
_NOT_FINITE = tl.constexpr(sampling.NOT_FINITE)
_SEEN, _GENERATED, _FORBIDDEN = map(tl.constexpr, (sampling.SEEN, sampling.GENERATED, sampling.FORBIDDEN))
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _PRESENCE, _REPETITION, _UNIFORM, _NUMBERS = map(tl.constexpr, range(8))


@triton.jit
def _setting(numbers: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    return tl.load(numbers + tl.program_id(0) * _NUMBERS + WHICH).to(tl.float32)


@triton.jit
def _load_scores(
    logits: tl.tensor, stride: tl.tensor, numbers: tl.tensor, marks: tl.tensor, block: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One block of this program's row, with its penalties. NaN becomes infinity, which a maximum cannot lose."""
    row, ids = tl.program_id(0).to(tl.int64), block * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + row * stride + ids, ids < SIZE, 0.0).to(tl.float32)
    if marks is not None:
        mark, repetition = tl.load(marks + row * SIZE + ids, ids < SIZE, 0), _setting(numbers, _REPETITION)
        scores = tl.where(mark & _SEEN != 0, tl.where(scores > 0, scores / repetition, scores * repetition), scores)
        scores -= tl.where(mark & _GENERATED != 0, _setting(numbers, _PRESENCE), 0.0)
        scores = tl.where(mark & _FORBIDDEN != 0, -float("inf"), scores)
    return tl.where(ids < SIZE, tl.where(scores == scores, scores, float("inf")), -float("inf"))


@triton.jit
def _load_by_block(values: tl.tensor, other: tl.tensor, BLOCKS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, LANES)
    return tl.load(values + tl.program_id(0) * BLOCKS + lane, lane < BLOCKS, other)


@triton.jit
def _weights(scores: tl.tensor, peak: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """The likeliest token has 1."""
    return tl.exp((scores - peak) / tl.maximum(_setting(numbers, _TEMPERATURE), 1e-30))


@triton.jit
def _kept_weights(scores: tl.tensor, peak: tl.tensor, numbers: tl.tensor, thresholds: tl.tensor) -> tl.tensor:
    weights = _weights(scores, peak, numbers)
    kept = weights >= _setting(numbers, _MIN_P)
    if thresholds is not None:
        kept &= scores >= tl.load(thresholds + tl.program_id(0))
    return tl.where(kept, weights, 0.0).to(tl.float64)


@triton.jit
def _first_to_reach(weights: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first place with a weight at which their sum reaches `target`, or else the last; and the sum before it."""
    place = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, place, 0))
    found = tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) >= target), place, last))
    return found, tl.sum(tl.where(place < found, weights, 0.0))


@triton.jit
def _float_of_rank(rank: tl.tensor) -> tl.tensor:
    """Counts through all floats in rising order as `rank`, a uint32, rises. Both ends are NaN."""
    return tl.where(rank >> 31 != 0, rank << 1 >> 1, rank ^ 0xFFFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _highest_to_reach(scores: tl.tensor, weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The highest score at or above which the weights add up to `target`, or -inf. It is found bit by bit.

    `tl.topk` would take ten seconds to compile at this size.
    """
    rank = tl.zeros((), tl.uint32)
    bit = tl.full((), 1 << 31, tl.uint32)
    for _ in range(32):
        reaches = tl.sum(tl.where(scores >= _float_of_rank(rank | bit), weights, 0)) >= target
        rank = tl.where(reaches, rank | bit, rank)
        bit >>= 1
    return tl.where(rank == 0, -float("inf"), _float_of_rank(rank))


@triton.jit
def _scan(
    logits: tl.tensor, stride: tl.tensor, numbers: tl.tensor, marks: tl.tensor,
    peaks: tl.tensor, likeliest: tl.tensor, tops: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(1)
    place = tl.program_id(0) * tl.num_programs(1) + block
    scores = _load_scores(logits, stride, numbers, marks, block, SIZE, BLOCK)
    peak = tl.max(scores)
    tl.store(peaks + place, peak)
    tl.store(likeliest + place, block * BLOCK + tl.min(tl.where(scores == peak, tl.arange(0, BLOCK), BLOCK)))
    if tops is not None:
        least = _highest_to_reach(scores, 1, _RANKED)
        is_above = (scores > least).to(tl.int32)
        tl.store(tops + place * _RANKED + tl.cumsum(is_above, 0) - 1, scores, is_above != 0)
        tl.store(tops + place * _RANKED + tl.arange(0, _RANKED), least, tl.arange(0, _RANKED) >= tl.sum(is_above))


@triton.jit
def _threshold(
    tops: tl.tensor, numbers: tl.tensor, thresholds: tl.tensor,
    SIZE: tl.constexpr, BLOCKS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    top = _load_by_block(tops, -float("inf"), BLOCKS * _RANKED, LANES * _RANKED)
    top_k, top_p = _setting(numbers, _TOP_K), _setting(numbers, _TOP_P)
    least, peak = _highest_to_reach(top, 1, top_k), tl.max(top)
    if top_p < 1:  # Of the scores that tie for the last of the top_k places, only so many count as have a place.
        weights = _weights(top, peak, numbers)
        ties = top_k - tl.sum((top > least).to(tl.int32))
        total = tl.sum(tl.where(top > least, weights, 0.0)) + ties * _weights(least, peak, numbers)
        least = tl.maximum(least, _highest_to_reach(top, weights, top_p * total))
    tl.store(thresholds + tl.program_id(0), tl.where((top_k == SIZE) & (top_p == 1), -float("inf"), least))


@triton.jit
def _sum_weights(
    logits: tl.tensor, stride: tl.tensor, numbers: tl.tensor, marks: tl.tensor,
    peaks: tl.tensor, thresholds: tl.tensor, sums: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    peak = tl.max(_load_by_block(peaks, -float("inf"), BLOCKS, LANES))
    scores = _load_scores(logits, stride, numbers, marks, tl.program_id(1), SIZE, BLOCK)
    total = tl.sum(_kept_weights(scores, peak, numbers, thresholds))
    tl.store(sums + tl.program_id(0) * BLOCKS + tl.program_id(1), total)


@triton.jit
def _choose(
    logits: tl.tensor, stride: tl.tensor, numbers: tl.tensor, marks: tl.tensor,
    peaks: tl.tensor, likeliest: tl.tensor, thresholds: tl.tensor, sums: tl.tensor, tokens: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    block_peaks = _load_by_block(peaks, -float("inf"), BLOCKS, LANES)
    peak = tl.max(block_peaks)
    token = tl.min(tl.where(block_peaks == peak, _load_by_block(likeliest, SIZE, BLOCKS, LANES), SIZE))
    if sums is not None:
        block_sums = _load_by_block(sums, 0.0, BLOCKS, LANES)
        target = tl.sum(block_sums) * tl.load(numbers + tl.program_id(0) * _NUMBERS + _UNIFORM)
        block, before = _first_to_reach(block_sums, target)
        scores = _load_scores(logits, stride, numbers, marks, block, SIZE, BLOCK)
        drawn = block * BLOCK + _first_to_reach(_kept_weights(scores, peak, numbers, thresholds), target - before)[0]
        token = tl.where(_setting(numbers, _TEMPERATURE) > 0, drawn, token)
    tl.store(tokens + tl.program_id(0), tl.where(tl.abs(peak) < float("inf"), token, _NOT_FINITE))


def choose_tokens(logits: Tensor, numbers: Tensor | None, marks: Tensor | None, draws: bool, ranked: int) -> Tensor:
    logits = unit_stride(logits)
    rows, size = logits.shape
    block = min(_BLOCK, max(2 * _RANKED.value, triton.next_power_of_2(size)))
    blocks = triton.cdiv(size, block)
    inputs = logits, logits.stride(0), numbers, marks
    sizes = {"SIZE": size, "BLOCKS": blocks, "LANES": max(2, triton.next_power_of_2(blocks)), "num_warps": 8}
    peaks, likeliest = (logits.new_empty(rows, blocks, dtype=dtype) for dtype in (torch.float32, torch.int32))
    tops = peaks.new_empty(rows, blocks, _RANKED.value) if draws and 0 < ranked <= _RANKED.value else None
    launch(_scan, (rows, blocks), *inputs, peaks, likeliest, tops, SIZE=size, BLOCK=block, num_warps=8)
    thresholds = sums = None
    if tops is not None:
        launch(_threshold, (rows,), tops, numbers, thresholds := peaks.new_empty(rows), **sizes)
    elif draws and ranked and numbers is not None:
        thresholds = sampling.thresholds(sampling.penalised(logits, numbers, marks), numbers, ranked)
    if draws:
        sums = peaks.new_empty(rows, blocks, dtype=torch.float64)
        launch(_sum_weights, (rows, blocks), *inputs, peaks, thresholds, sums, BLOCK=block, **sizes)
    tokens = peaks.new_empty(rows, dtype=torch.int64)
    launch(_choose, (rows,), *inputs, peaks, likeliest, thresholds, sums, tokens, BLOCK=block, **sizes)
    return tokens
