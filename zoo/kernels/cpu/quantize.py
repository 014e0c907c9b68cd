"""Weights [N, K] to int8 or int4 codes and fp16 scales. One program owns one row.

A group's value of largest magnitude goes near the most negative code, which has no positive twin. For int4 several
steps around that are tried, each with its least-squares scale, and the one that leaves the least error is kept.
"""

from torch import Tensor

from zoo.kernels.cpu.launch import kernel
from zoo.kernels.cpu.simd import (
    LANES,
    ROUNDER,
    Floats,
    Pointer,
    fill,
    if_less,
    inline,
    largest,
    load,
    scalar,
    scratch,
    store,
    total,
)

GROUP = 32
_TRIALS, _SPACING = 9, 0.25


@inline
def _codes(x: Floats, inverse: float, lowest: float) -> Floats:
    rounded = x * inverse + ROUNDER - ROUNDER
    return if_less(rounded, lowest, lowest, if_less(rounded, -lowest, rounded, -1.0 - lowest))


@inline
def _best_scale(group: Pointer, peak: float, lowest: float, trials: int) -> float:
    squares = fill(0.0)
    for i in range(0, GROUP, LANES):
        squares += load(group, i, LANES) * load(group, i, LANES)
    floor = total(squares) / GROUP
    best, best_gain = peak / lowest + 0 * floor, 0.0  # A weight that is not finite makes its scale NaN.
    for trial in range(trials):
        inverse, along, norm = (lowest + (trial - trials // 2) * _SPACING) / peak, fill(0.0), fill(0.0)
        for i in range(0, GROUP, LANES):
            x = load(group, i, LANES)
            codes = _codes(x, inverse, lowest)
            weighted = codes * (x * x + floor)  # Large weights matter most to the output.
            along, norm = along + weighted * x, norm + weighted * codes
        scale = total(along) / total(norm)
        if scale * total(along) > best_gain:
            best, best_gain = scale, scale * total(along)
    return best


@kernel
def _quantize(row: int, weight: Pointer, values: Pointer, scales: Pointer, depth: int, groups: int, bits: int) -> None:
    group = scratch(GROUP)
    wide = bits == 8
    lowest = -128.0 if wide else -8.0
    for index in range(row * groups, (row + 1) * groups):
        first, high, low = (index - row * groups) * GROUP, fill(0.0), fill(0.0)
        for i in range(0, GROUP, LANES):
            x = load(weight, row * depth + first + i, depth - first - i)
            high, low = if_less(high, x, x, high), if_less(x, low, x, low)
            store(group, i, x, LANES)
        above, below = largest(high), largest(0.0 - low)
        store(
            scales,
            index,
            fill(_best_scale(group, above if above > below else -below, lowest, 0 if wide else _TRIALS)),
            1,
        )
        scale = scalar(scales, index)  # As rounded to 16 bits.
        for i in range(0, GROUP, LANES):
            store(group, i, _codes(load(group, i, LANES), 1.0 / scale if scale != 0 else 0.0, lowest), LANES)
        if wide:
            for i in range(GROUP):
                values[index * GROUP + i] = int(group[i])
        else:
            for i in range(GROUP // 2):
                values[index * GROUP // 2 + i] = int(group[2 * i]) & 15 | (int(group[2 * i + 1]) & 15) << 4


def round_to_integers(values: Tensor, scales: Tensor, weight: Tensor, bits: int) -> None:
    rows, groups = scales.shape
    _quantize[rows](weight.contiguous(), values, scales, weight.shape[1], groups, bits)
