"""The CPU's kernel for `fusions.sampling.choose_tokens`, for all but a sort. One program owns one row of logits."""

import math

import torch
from torch import Tensor

from zoo.kernels.cpu.launch import Absent, Doubles, kernel
from zoo.kernels.cpu.simd import (
    WIDE,
    Floats,
    Pointer,
    at,
    exp,
    fill_wide,
    given,
    if_less,
    inline,
    largest,
    load_wide,
    scalar,
    scratch,
    store,
    total,
)
from zoo.kernels.fusions import sampling as definition
from zoo.kernels.fusions.sampling import FORBIDDEN, GENERATED, MOST_RANKED_WITHOUT_SORT, NOT_FINITE, SEEN
from zoo.kernels.layout import unit_stride

NUMBERS = 7  # of a row
TEMPERATURE, TOP_K, _TOP_P, _MIN_P, _PRESENCE, _REPETITION, _UNIFORM = range(NUMBERS)


@inline
def rank(scores: Pointer, size: int, top: Pointer, count: int) -> None:
    """Fill `top` with the `count` greatest scores, greatest first. NaN is passed over."""
    for i in range(count):
        top[i] = -math.inf
    for first in range(0, size, WIDE):
        if first + WIDE <= size and largest(load_wide(scores, first, WIDE)) <= top[count - 1]:
            continue
        for token in range(first, min(size, first + WIDE)):
            score, place = scalar(scores, token), count - 1
            if score > top[place]:
                while place > 0 and score > top[place - 1]:
                    top[place] = top[place - 1]
                    place -= 1
                top[place] = score


@inline
def _penalise(scores: Pointer, marks: Pointer, numbers: Pointer, size: int) -> None:
    presence, repetition = largest(fill_wide(numbers[_PRESENCE])), largest(fill_wide(numbers[_REPETITION]))  # as fp32
    for first in range(0, size, WIDE):
        if largest(load_wide(marks, first, size - first)) == 0:
            continue
        for token in range(first, min(size, first + WIDE)):
            if marks[token] & SEEN:
                scores[token] = scores[token] / repetition if scores[token] > 0 else scores[token] * repetition
            if marks[token] & GENERATED:
                scores[token] -= presence
            if marks[token] & FORBIDDEN:
                scores[token] = -math.inf


@inline
def _threshold(top: Pointer, count: int, temperature: float, top_p: float) -> float:
    """The least of the `count` best scores that top_p keeps."""
    whole = before = 0.0
    for i in range(count):
        whole += math.exp((top[i] - top[0]) / temperature)
    for i in range(1, count if top_p < 1 else 0):
        before += math.exp((top[i - 1] - top[0]) / temperature)
        if before >= top_p * whole:
            return top[i - 1]
    return top[count - 1]


@inline
def _weights(scores: Floats, peak: float, temperature: float, least: float, min_p: float) -> Floats:
    weights = exp(if_less(scores, least, -math.inf, (scores - peak) / temperature))
    return if_less(weights, min_p, 0.0, weights)


@inline
def _draw(scores: Pointer, size: int, peak: float, least: float, numbers: Pointer) -> int:
    """The first token at which the running sum of weights reaches the random share of their total."""
    temperature, min_p, weights = max(numbers[TEMPERATURE], 1e-30), numbers[_MIN_P], scratch(WIDE)
    target, chosen = math.inf, 0
    for _ in range(2):  # The first pass finds the total.
        running = 0.0
        for first in range(0, size, WIDE):
            block = load_wide(scores, first, WIDE)
            if largest(block) < least:
                continue
            store(weights, 0, _weights(block, peak, temperature, least, min_p), WIDE)
            before, running = running, running + total(load_wide(weights, 0, WIDE))
            if running >= target and running > before:
                for i in range(WIDE):
                    if weights[i] > 0:
                        before, chosen = before + weights[i], first + i
                        if before >= target:
                            break
                return chosen
        target = running * numbers[_UNIFORM]
    return chosen


@kernel
def _choose_tokens(
    row: int, logits: Pointer, all_numbers: Pointer, marks: Pointer, all_scores: Pointer, tokens: Pointer,
    stride: int, size: int, padded_size: int,
) -> None:  # fmt: skip
    scores, numbers = at(all_scores, row * padded_size), at(all_numbers, row * NUMBERS)
    for i in range(0, size, WIDE):
        store(scores, i, fill_wide(-math.inf), WIDE)
        store(scores, i, load_wide(logits, row * stride + i, size - i), size - i)
    if given(marks):
        _penalise(scores, at(marks, row * size), numbers, size)
    peaks, flaws = fill_wide(-math.inf), fill_wide(0.0)
    for i in range(0, size, WIDE):
        block = load_wide(scores, i, WIDE)
        peaks, flaws = if_less(peaks, block, block, peaks), flaws + if_less(block, math.inf, 0.0, 1.0)
    peak = largest(peaks)
    if total(flaws) > 0 or peak == -math.inf:
        tokens[row] = NOT_FINITE
    elif given(all_numbers) and numbers[TEMPERATURE] > 0:
        least, top, count = -math.inf, scratch(MOST_RANKED_WITHOUT_SORT), int(numbers[TOP_K])
        if count <= MOST_RANKED_WITHOUT_SORT:
            rank(scores, size, top, count)
            least = _threshold(top, count, max(numbers[TEMPERATURE], 1e-30), numbers[_TOP_P])
        tokens[row] = _draw(scores, size, peak, least, numbers)
    else:
        token = 0
        while largest(load_wide(scores, token, WIDE)) < peak:
            token += WIDE
        while scores[token] < peak:
            token += 1
        tokens[row] = token


def choose_tokens(logits: Tensor, numbers: Tensor | None, marks: Tensor | None, draws: bool, ranked: int) -> Tensor:
    """`numbers` must be contiguous."""
    if ranked > MOST_RANKED_WITHOUT_SORT:  # A sort of the whole vocabulary is left to PyTorch.
        return definition.choose_tokens(logits, numbers, marks, draws, ranked)
    (rows, size), logits = logits.shape, unit_stride(logits if logits.dtype == torch.bfloat16 else logits.float())
    scores = logits.new_empty(rows, math.ceil(size / WIDE) * WIDE, dtype=torch.float32)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    _choose_tokens[rows](
        logits, Doubles(numbers), Absent(torch.uint8) if marks is None else marks.contiguous(), scores, tokens,
        logits.stride(0), size, scores.shape[1],
    )  # fmt: skip
    return tokens
