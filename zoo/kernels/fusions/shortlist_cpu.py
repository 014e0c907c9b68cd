"""A head's greatest logits, exactly, from a copy of it in four bits and the few of its own rows that could matter.

The copy has each row, less the mean row, in steps of a seventh of its peak. A fixed random dither is added before the
rounding and taken off afterwards, so that the errors are independent and uniform within a step, whatever the weights.
A logit then exceeds its estimate by z standard deviations with a probability below exp(-z^2 / 2). The rounding of the
inputs is bounded outright. All rows whose bound reaches the k-th exact logit are computed as the whole head would.
"""

import math
from typing import Any

import torch
from numba import types
from torch import Tensor

from zoo.kernels.cpu.compiler import inline_choice
from zoo.kernels.cpu.glue import embed
from zoo.kernels.cpu.launch import Doubles, fp32, kernel
from zoo.kernels.cpu.matrix import multiply_rows, pointers, read, row_of
from zoo.kernels.cpu.product import Inputs
from zoo.kernels.cpu.simd import (
    LANES,
    ROUNDER,
    Pointer,
    at,
    fill,
    given,
    if_less,
    inline,
    integer_scratch,
    largest,
    load,
    scratch,
    store,
    total,
)
from zoo.kernels.cpu.strip_inputs import arithmetic_for, arrange_inputs, as_rounded, input_pitch
from zoo.kernels.cpu.strip_layout import STRIP
from zoo.kernels.cpu.strips import multiply_strip
from zoo.kernels.cpu.tile import dot
from zoo.kernels.fusions.sampling import MOST_RANKED_WITHOUT_SORT
from zoo.kernels.fusions.sampling_cpu import NUMBERS, TEMPERATURE, TOP_K, rank
from zoo.kernels.packing import AFFINE_GROUP
from zoo.kernels.quantized import Matrix, allocate
from zoo.kernels.rounding import FOR_FEW_BITS, rounds_inputs

FORMAT = "affine4"
_DEVIATIONS = 7.5  # z. Each of the k greatest logits is then missed less than once in 10^12 steps.
_SCALE = 1 + 32 / 1024  # of every group of the copy: the fp16 next to 1 whose last bits put the zero at code 8
_LARGEST_CODE = 7
_ROWS = 2048  # of one program
_LIST_SIZE = 2 * _ROWS + STRIP
_SUMS_ERROR = 1e-4  # more than fp32 adds to a dot product, as a share of the two lengths' product
_SLACK = 2**-7  # of a logit's size, which covers its rounding to 16 bits


@kernel
def _make_copy(
    program: int, values: Pointer, scales: Pointer, mean: Pointer, dither: Pointer,
    codes: Pointer, steps: Pointer, norms: Pointer, size: int, depth: int,
) -> None:  # fmt: skip
    levels = scratch(AFFINE_GROUP)
    for n in range(program * _ROWS, min(size, (program + 1) * _ROWS)):
        row, peaks, squares = row_of(values, scales, n, depth), fill(1e-30), fill(0.0)
        for k in range(0, depth, LANES):
            w = read(row, k, LANES) - load(mean, k, LANES)
            sizes = if_less(w, 0.0, 0.0 - w, w)
            peaks, squares = if_less(peaks, sizes, sizes, peaks), squares + w * w
        steps[n] = largest(peaks) / (_LARGEST_CODE - 0.001)
        norms[n] = math.sqrt(total(squares))
        for first in range(0, depth, AFFINE_GROUP):
            for i in range(0, AFFINE_GROUP, LANES):
                w = read(row, first + i, LANES) - load(mean, first + i, LANES)
                store(levels, i, w / steps[n] + load(dither, first + i, LANES) + ROUNDER - (ROUNDER - 8), LANES)
            for i in range(AFFINE_GROUP // 2):
                codes[(n * depth + first) // 2 + i] = int(levels[2 * i] + 16 * levels[2 * i + 1])


@inline
def _distance(a: Pointer, b: Pointer, depth: int) -> float:
    squares = fill(0.0)
    for k in range(0, depth, LANES):
        difference = load(a, k, LANES) - load(b, k, LANES)
        squares += difference * difference
    return math.sqrt(total(squares))


@kernel
def _bound(
    program: int, all_x: Pointer, all_rounded: Pointer, all_estimates: Pointer, all_bounds: Pointer,
    mean: Pointer, dither: Pointer, steps: Pointer, norms: Pointer, size: int, depth: int,
) -> None:  # fmt: skip
    """Turn the copy's products with the rounded inputs into estimates of the head's with x, and upper bounds."""
    row, block = divmod(program, (size + 8 * _ROWS - 1) // (8 * _ROWS))
    x, rounded = at(all_x, row * depth), at(all_rounded, row * depth)
    estimates, bounds = at(all_estimates, row * size), at(all_bounds, row * size)
    length = math.sqrt(dot(rounded, rounded, depth))
    distance = _distance(x, rounded, depth) + _SUMS_ERROR * length
    dithered, common = dot(rounded, dither, depth), dot(x, mean, depth)
    per_step, margin = _DEVIATIONS * length / math.sqrt(12), _SUMS_ERROR * length * math.sqrt(dot(mean, mean, depth))
    for n in range(block * 8 * _ROWS, min(size, (block + 1) * 8 * _ROWS), LANES):
        left = size - n
        step = load(steps, n, left)
        estimate = (load(estimates, n, left) * (1 / _SCALE) - dithered) * step + common
        store(estimates, n, estimate, left)
        store(bounds, n, estimate + step * per_step + load(norms, n, left) * distance + margin, left)


@kernel
def _last_wanted(row: int, scores: Pointer, all_numbers: Pointer, thresholds: Pointer, size: int, exact: int) -> None:
    """The least score that the row's sampling can look at."""
    numbers, top = at(all_numbers, row * NUMBERS), scratch(MOST_RANKED_WITHOUT_SORT)
    count = int(numbers[TOP_K]) if given(all_numbers) and numbers[TEMPERATURE] > 0 else 1
    count = min(count, MOST_RANKED_WITHOUT_SORT)
    rank(at(scores, row * size), size, top, count)
    least = top[count - 1]
    thresholds[row] = least - _SLACK * max(least, -least) if exact else least


def _in_strip(
    inputs: Pointer, token: int, tokens: int, values: Pointer, scales: Pointer, rows: Pointer, count: int, depth: int,
    sums: Pointer,
) -> None:  # fmt: skip
    for n in range(count, STRIP):
        rows[n] = rows[0]
    multiply_strip(at(inputs, token * input_pitch(inputs)), tokens, 1, values, scales, rows, depth, sums, False)


def _row_by_row(
    inputs: Pointer, token: int, tokens: int, values: Pointer, scales: Pointer, rows: Pointer, count: int, depth: int,
    sums: Pointer,
) -> None:  # fmt: skip
    for n in range(count):
        multiply_rows(at(inputs, token * depth), values, scales, rows[n], 1, depth, at(sums, n))


_multiply_listed = inline_choice(lambda inputs, *_: _in_strip if inputs.dtype == types.uint8 else _row_by_row)


@kernel
def _compute_listed(
    program: int, inputs: Pointer, values: Pointer, scales: Pointer, all_bounds: Pointer, thresholds: Pointer,
    all_logits: Pointer, tokens: int, size: int, depth: int,
) -> None:  # fmt: skip
    """The logits whose bounds are not below the threshold, and minus infinity for the others."""
    token, block = divmod(program, (size + 2 * _ROWS - 1) // (2 * _ROWS))
    bounds, logits, threshold = at(all_bounds, token * size), at(all_logits, token * size), thresholds[token]
    end, count = min(size, (block + 1) * 2 * _ROWS), 0
    rows, sums = integer_scratch(_LIST_SIZE), scratch(STRIP)
    for first in range(block * 2 * _ROWS, end, LANES):
        store(logits, first, fill(-math.inf), end - first)
        if total(if_less(load(bounds, first, end - first), threshold, 0.0, 1.0)) > 0:
            for n in range(first, min(end, first + LANES)):
                rows[count] = n
                count += not bounds[n] < threshold
    for first in range(0, count, STRIP):
        listed = min(STRIP, count - first)
        _multiply_listed(inputs, token, tokens, values, scales, at(rows, first), listed, depth, sums)
        for n in range(listed):
            store(logits, rows[first + n], load(sums, n, 1), 1)


class Shortlist:
    def __init__(self, head: Matrix, size: int, round_for_bits: int) -> None:
        """For the first `size` rows of a contiguous head, whose width is a multiple of AFFINE_GROUP."""
        self._head, self._size, self._round_for_bits = head, size, round_for_bits
        depth, seeded = head.shape[1], dict[str, Any](generator=torch.Generator().manual_seed(0), device="cpu")
        self._mean = embed(torch.randint(size, (1024,), **seeded), head, torch.float32).nan_to_num(0, 0, 0).mean(0)
        self._dither = torch.rand(depth, dtype=torch.float32, **seeded) - 0.5
        self._copy = allocate((size, depth), FORMAT)
        self._copy.scales.fill_(_SCALE)
        self._steps, self._norms = (self._mean.new_empty(size) for _ in range(2))
        _make_copy[math.ceil(size / _ROWS)](
            *pointers(head), self._mean, self._dither, self._copy.values, self._steps, self._norms, size, depth
        )
        self._fingerprint = self._probe()

    def _probe(self) -> Tensor:
        return Inputs(self._dither[None], self._round_for_bits).times([self._head]).view(torch.int32)

    def is_current(self) -> bool:
        """Whether the head still has the values that were copied. Finding out reads all of it."""
        return torch.equal(self._probe(), self._fingerprint)

    def estimate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Estimates of the logits of contiguous fp32 x [R, H], and upper bounds on them."""
        estimates, (rows, depth) = Inputs(x, FOR_FEW_BITS).times([self._copy]), x.shape
        bounds = torch.empty_like(estimates)
        rounded = as_rounded(x)
        met = rounded if rounds_inputs(self._head, self._round_for_bits) else x
        programs = rows * math.ceil(self._size / (8 * _ROWS))
        _bound[programs](
            met, rounded, estimates, bounds, self._mean, self._dither, self._steps, self._norms, self._size, depth
        )
        return estimates, bounds

    def logits(self, hidden: Tensor, numbers: Tensor | None) -> Tensor:
        """[R, size], with minus infinity for most of those that a row's top_k, or its greedy choice, leaves out."""
        x, size, (rows, depth) = fp32(hidden).contiguous(), self._size, hidden.shape
        (estimates, bounds), logits, thresholds = self.estimate(x), hidden.new_empty(rows, size), x.new_empty(rows)
        arithmetic = arithmetic_for(x.dtype, self._head, self._round_for_bits)
        inputs = arrange_inputs(x, arithmetic) if arithmetic[0] == torch.uint8 else x
        # The rows with the k best estimates give k exact logits. All rows that could reach those follow.
        for scores, listed_by in ((estimates, estimates), (logits, bounds)):
            _last_wanted[rows](scores, Doubles(numbers), thresholds, size, scores is logits)
            _compute_listed[rows * math.ceil(size / (2 * _ROWS))](
                inputs, *pointers(self._head), listed_by, thresholds, logits, rows, size, depth
            )
        return logits
