"""Weights [N, K] to the codes and scales of `formats/affine.py`. One program owns some groups of one row.

For each group, a few grids around the one that spans its values are each refined by weighted least squares. The best is
then moved to the nearest scales and zeros that can be stored, and of those the one with the least error is kept.
"""

import torch
from torch import Tensor

from zoo.kernels.cpu.launch import kernel
from zoo.kernels.cpu.simd import (
    LANES,
    ROUNDER,
    Floats,
    Pointer,
    at,
    fill,
    given,
    if_less,
    inline,
    largest,
    load,
    scalar,
    store,
    total,
)
from zoo.kernels.packing import AFFINE_GROUP as GROUP
from zoo.kernels.packing import ZERO_BITS, Packing

_TRIALS, _SPACING = 7, 0.4  # Each trial spreads the group over this many more codes than the one before.
_ZEROS = 1 << ZERO_BITS
_LARGEST_HALF, _NAN = 0x7BFF, 0x7E00


@inline
def _codes(x: Floats, inverse: float, zero: float, top: float) -> Floats:
    rounded = x * inverse + zero + ROUNDER - ROUNDER
    return if_less(0.0, rounded, if_less(rounded, top, rounded, top), 0.0)


@inline
def _best_grid(x: Pointer, importance: Pointer, top: float) -> tuple[float, float]:
    """The scale and the zero, before they are rounded for storage. The scale is NaN if a weight is not finite."""
    high = low = counts = sums = fill(0.0)
    for i in range(0, GROUP, LANES):
        values, weights = load(x, i, LANES), load(importance, i, LANES)
        high, low = if_less(high, values, values, high), if_less(values, low, values, low)
        counts, sums = counts + weights, sums + weights * values
    above, below, count = largest(high), largest(0.0 - low), total(counts)
    mean = total(sums) / count
    best_scale, best_gain = (above + below) / top + 0 * mean, 0.0
    best_zero = below / best_scale
    for trial in range(_TRIALS):
        inverse = (top + (trial - 2) * _SPACING) / (above + below)
        middle = (below - above) / 2 * inverse + top / 2
        code_sums = squares = products = fill(0.0)
        for i in range(0, GROUP, LANES):
            values = load(x, i, LANES)
            centred = _codes(values, inverse, middle, top) - top / 2
            weighted = centred * load(importance, i, LANES)
            code_sums, squares = code_sums + weighted, squares + weighted * centred
            products += weighted * (values - mean)
        mean_code = total(code_sums) / count
        scale = total(products) / (total(squares) - count * mean_code * mean_code)
        zero, gain = top / 2 + mean_code - mean / scale, scale * total(products)
        if gain > best_gain and 0.5 < scale * inverse < 2 and 0 <= zero <= top:
            best_scale, best_zero, best_gain = scale, zero, gain
    return best_scale, best_zero


@inline
def _error(x: Pointer, importance: Pointer, scale: float, zero: float, top: float) -> float:
    errors = fill(0.0)
    for i in range(0, GROUP, LANES):
        values = load(x, i, LANES)
        difference = (_codes(values, 1.0 / scale, zero, top) - zero) * scale - values
        errors += difference * difference * load(importance, i, LANES)
    return total(errors)


@inline
def _store_scale(x: Pointer, importance: Pointer, top: float, target: Pointer) -> None:
    """`target` points at an fp16, which indexing reads and writes as its bits."""
    scale, zero = _best_grid(x, importance, top)
    store(target, 0, fill(scale), 1)
    if not scale > 0:
        target[0] = 0 if scale == 0 else _NAN
        return
    zero_step, nearest = (top + 1) / _ZEROS, int(target[0])
    best, least = nearest, 1e38
    reach = 1 if top < 16 else 2  # With more codes, the steps between the scales that can be stored matter more.
    for zero_trial in range(-reach, 2 + reach):
        zero_code = min(max(int(zero / zero_step) + zero_trial, 0), _ZEROS - 1)
        for scale_trial in range(1 - reach, 1 + reach):
            upper_bits = ((nearest - zero_code) >> ZERO_BITS) + scale_trial
            bits = min(max(upper_bits, 0), _LARGEST_HALF >> ZERO_BITS) << ZERO_BITS | zero_code
            target[0] = bits
            error = _error(x, importance, scalar(target, 0), zero_code * zero_step, top)
            if error < least:
                best, least = bits, error
    target[0] = best


@kernel
def _round(
    row: int, weight: Pointer, codes: Pointer, scales: Pointer, importance: Pointer, feedback: Pointer,
    groups: int, first: int, end: int, top: int,
) -> None:  # fmt: skip
    for index in range(row * groups + first, row * groups + end):
        x = at(weight, index * GROUP)
        _store_scale(x, at(importance, (index - row * groups) * GROUP), top * 1.0, at(scales, index))
        scale, zero = scalar(scales, index), (scales[index] & _ZEROS - 1) * (top + 1) / _ZEROS
        inverse = 1.0 / scale if scale > 0 else 0.0
        if given(feedback):
            for j in range(GROUP):
                code = largest(_codes(fill(x[j]), inverse, zero, top * 1.0))
                codes[index * GROUP + j] = int(code)
                error = (x[j] - (code - zero) * scale) / feedback[j * GROUP + j]
                for i in range(j & -LANES, GROUP, LANES):  # Left of its diagonal, the feedback is 0.
                    store(x, i, load(x, i, LANES) - error * load(feedback, j * GROUP + i, LANES), LANES)
                x[j] = error
        else:
            for i in range(0, GROUP, LANES):
                store(x, i, _codes(load(x, i, LANES), inverse, zero, top * 1.0), LANES)
            for j in range(GROUP):
                codes[index * GROUP + j] = int(x[j])


def round_groups(
    weight: Tensor, codes: Tensor, scales: Tensor, importance: Tensor, feedback: Tensor | None,
    groups: range, packing: Packing,
) -> None:  # fmt: skip
    """Fill `codes` and `scales` for these groups of the fp32 `weight`, which is overwritten there.

    With `feedback` [GROUP, GROUP], what is left in `weight` is each column's error over its entry of the diagonal.
    """
    by_group = importance.view(-1, GROUP)
    relative = torch.nan_to_num(by_group / by_group.amax(1, keepdim=True), nan=1.0).clamp(min=1e-5)
    top = (1 << packing.codes.width) - 1
    _round[len(weight)](weight, codes, scales, relative, feedback, len(by_group), groups.start, groups.stop, top)
