"""The Triton decoder of any `Packing`, which it finds after the four strides.

Codes are loaded byte by byte at the addresses that the description gives. Those of a run are adjacent, so Triton joins
their loads as far as the blocks' alignment allows. Scales and minima are decoded once for each group.
"""

import triton
import triton.language as tl

from zoo.kernels.gpu.nibbles import read_nibbles, spread
from zoo.kernels.packing import ZERO_BITS

_ZERO_MASK = tl.constexpr((1 << ZERO_BITS) - 1)


@triton.jit
def _unsigned(blocks: tl.tensor, index: tl.tensor, mask: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    index += BITS.skip
    raw = tl.load(blocks + BITS.offset + index // BITS.span * BITS.run + index % BITS.run, mask, 0).to(tl.int32)
    return raw >> index % BITS.span // BITS.run * BITS.width & (1 << BITS.width) - 1


@triton.jit
def _read(blocks: tl.tensor, index: tl.tensor, mask: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """Number `index` of a field, for each of the pointers to a block."""
    if FIELD.kind == "float8":  # Moved up, its bits are the value / 256 in fp16.
        raw = tl.load(blocks + FIELD.offset + index, mask, 0).to(tl.int8).to(tl.int16)
        numbers = (raw << 7 & -0x4080).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif FIELD.kind == "six bits":
        own = tl.load(blocks + FIELD.offset + 4 * FIELD.half + index % 4, mask, 0).to(tl.int32)
        low = tl.load(blocks + FIELD.offset + 8 + index % 4, mask, 0).to(tl.int32) >> 4 * FIELD.half & 15
        numbers = tl.where(index < 4, own & 63, low | own >> 2 & 48)
    else:
        numbers = _unsigned(blocks, index, mask, FIELD.low)
        if FIELD.high is not None:
            numbers |= _unsigned(blocks, index, mask, FIELD.high) << FIELD.low.width
        numbers = (numbers ^ 128) - 128 if FIELD.signed else numbers - FIELD.zero
    return numbers


@triton.jit
def _half(places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(places.to(tl.pointer_type(tl.float16)), mask, 0.0).to(tl.float32)


@triton.jit
def _scales(
    blocks: tl.tensor, beside: tl.tensor, group: tl.tensor, mask: tl.tensor, PACKING: tl.constexpr
) -> tl.tensor:
    if PACKING.factor_at is None:
        factors = tl.load(beside, mask, 0.0).to(tl.float32)
    elif PACKING.factor_is_exponent:
        exponent = tl.load(blocks + PACKING.factor_at, mask, 0).to(tl.int32)
        factors = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).to(tl.float32, bitcast=True)
    else:
        factors = _half(blocks + PACKING.factor_at, mask)
    if PACKING.group_scales is not None:
        factors *= _read(blocks, group, mask, PACKING.group_scales).to(tl.float32)
    if PACKING.beside == "multiplier_and_divisor":
        factors /= tl.load(beside + 1, mask, 1.0).to(tl.float32)
    return factors


@triton.jit
def _zeros(beside: tl.tensor, mask: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    if PACKING.beside == "scale_and_zero":
        zeros = tl.load(beside + 1, mask, 0.0).to(tl.float32)
    else:
        zeros = (tl.load(beside, mask, 0.0).to(tl.int16, bitcast=True) & _ZERO_MASK).to(tl.float32) * PACKING.zero_step
    return zeros


@triton.jit
def _codes(
    rows: tl.tensor, start: tl.tensor, live: tl.tensor, PADDED: tl.constexpr, STEP: tl.constexpr, PACKING: tl.constexpr
) -> tl.tensor:
    """fp32 [rows, STEP], from the pointers to the rows."""
    k = tl.multiple_of(start, STEP) + tl.arange(0, STEP)[None, :]
    mask = live[:, None] if PADDED % STEP == 0 else live[:, None] & (k < PADDED)
    codes = _read(rows + k // PACKING.size * PACKING.nbytes, k % PACKING.size, mask, PACKING.codes)
    if PACKING.levels is not None:
        early, late = tl.full((1, 1), PACKING.early_levels, tl.int64), tl.full((1, 1), PACKING.late_levels, tl.int64)
        codes = (tl.where(codes < 8, early, late) >> (codes & 7) * 8).to(tl.int8).to(tl.int32)
    # Converting an integer is slow. Added to the bits of the float 1.5 * 2^23, it is added to that float.
    return (codes + 0x4B400000).to(tl.float32, bitcast=True) - 1.5 * 2**23


@triton.jit
def read_packed(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
    DEPTH: tl.constexpr, STRIDES: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    PACKING: tl.constexpr = STRIDES[4]
    PADDED: tl.constexpr = (DEPTH + PACKING.size - 1) // PACKING.size * PACKING.size
    GROUPS: tl.constexpr = (STEP + PACKING.group - 1) // PACKING.group
    first = start + tl.arange(0, GROUPS)[None, :] * PACKING.group
    mask = live[:, None] if PADDED % STEP == 0 else live[:, None] & (first < PADDED)
    row_starts = values + rows[:, None] * STRIDES[0]
    blocks, group = row_starts + first // PACKING.size * PACKING.nbytes, first % PACKING.size // PACKING.group
    beside = scales + rows[:, None] * STRIDES[2] + first // PACKING.size * PACKING.scales_per_block
    factors = _scales(blocks, beside, group, mask, PACKING)
    if PACKING.is_plain_nibbles:
        zeros = _zeros(beside, mask, PACKING)
        codes, factors = read_nibbles(values, factors, zeros, rows, start, live, PADDED // 2, STRIDES[0], STEP, DTYPE)
    else:
        codes = _codes(row_starts, start, live, PADDED, STEP, PACKING)
        if PACKING.has_zeros:
            codes -= spread(_zeros(beside, mask, PACKING), STEP)
        if PACKING.minimum_at is not None:  # No factor can be taken out of these weights.
            minima = _half(blocks + PACKING.minimum_at, mask)
            if PACKING.group_minima is not None:
                minima *= -_read(blocks, group, mask, PACKING.group_minima).to(tl.float32)
            codes = codes * spread(factors, STEP) + spread(minima, STEP)
            factors = tl.full(factors.shape, 1, tl.float32)
    return codes, factors
