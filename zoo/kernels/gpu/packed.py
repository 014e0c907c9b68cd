"""The Triton decoder of any `Packing`, which it finds after the four strides.

Four adjacent weights have their bits at the same place in four adjacent bytes. So codes are loaded and put together a
word at a time, and only then become floats. Scales and minima are decoded once for each group.

A part of the description is given a name before it is passed on, which Triton 3.6 needs.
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
        LOW: tl.constexpr = FIELD.low
        numbers = _unsigned(blocks, index, mask, LOW)
        if FIELD.high is not None:
            HIGH: tl.constexpr = FIELD.high
            numbers |= _unsigned(blocks, index, mask, HIGH) << FIELD.low.width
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
        GROUP_SCALES: tl.constexpr = PACKING.group_scales
        factors *= _read(blocks, group, mask, GROUP_SCALES).to(tl.float32)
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
def _place(quad: tl.tensor, BITS: tl.constexpr, PACKING: tl.constexpr) -> tl.tensor:
    """Where the four codes from 4 * `quad` on lie in a row, in units of the packing's alignment."""
    UNIT: tl.constexpr = PACKING.alignment
    inside = quad % (PACKING.size // 4)
    if BITS.run == 1:  # Single bits in their order, which are loaded as bytes.
        place = quad // (PACKING.size // 4) * PACKING.nbytes + inside // 2
    else:
        in_block = inside // (BITS.span // 4) * (BITS.run // UNIT) + inside % (BITS.run // 4) * (4 // UNIT)
        place = quad // (PACKING.size // 4) * (PACKING.nbytes // UNIT) + in_block
    return place


@triton.jit
def _quads(
    values: tl.tensor, rows: tl.tensor, start: tl.tensor, mask: tl.tensor,
    PITCH: tl.constexpr, STEP: tl.constexpr, BITS: tl.constexpr, PACKING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """uint32 [rows, STEP / 4], with one number of BITS in each byte.

    All sizes but a block's bytes are powers of two, so a place is that of the tile plus a constant one within it.
    """
    first, quad = tl.multiple_of(start // 4, STEP // 4), tl.arange(0, STEP // 4)[None, :]
    UNIT: tl.constexpr = 1 if BITS.run == 1 else PACKING.alignment
    units = values.to(tl.pointer_type(tl.uint32 if UNIT == 4 else tl.uint16 if UNIT == 2 else tl.uint8))
    places = units + BITS.offset // UNIT + rows[:, None] * (PITCH // UNIT) + _place(quad, BITS, PACKING)
    places += _place(first, BITS, PACKING)
    words = tl.load(places, mask, 0).to(tl.uint32)
    if BITS.run == 1:
        words = (words >> (quad % 2 * 4).to(tl.uint32) & 15) * 0x00204081
    else:
        for unit in tl.static_range(1, 4 // UNIT):
            words |= tl.load(places + unit, mask, 0).to(tl.uint32) << 8 * UNIT * unit
        runs = first % (BITS.span // 4) // (BITS.run // 4) + quad % (BITS.span // 4) // (BITS.run // 4)
        words >>= (runs * BITS.width).to(tl.uint32)
    return words if BITS.width == 8 else words & ((1 << BITS.width) - 1) * 0x01010101


@triton.jit
def _code_at(words: tl.tensor, zeros: tl.tensor, PLACE: tl.constexpr, PACKING: tl.constexpr) -> tl.tensor:
    """2^-22 times the code in one of a word's three low bytes, less `zeros`. Left in place, a code is a tiny float."""
    if PACKING.levels is None:
        tiny = (words & 255 << 8 * PLACE).to(tl.float32, bitcast=True)
        code = tiny * 2.0 ** (127 - 8 * PLACE) - zeros
    else:
        early, late = tl.full((1, 1), PACKING.early_levels, tl.int64), tl.full((1, 1), PACKING.late_levels, tl.int64)
        table = tl.where(words & 8 << 8 * PLACE == 0, early, late)
        level = (table >> (words << 3 >> 8 * PLACE & 56).to(tl.int64)).to(tl.int32) & 255 ^ 128
        code = level.to(tl.float32, bitcast=True) * 2.0**127 - 128 * 2.0**-22
    return code


@triton.jit
def _codes(
    values: tl.tensor, zeros: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
    PITCH: tl.constexpr, PADDED: tl.constexpr, STEP: tl.constexpr, PACKING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """2^-22 times the codes less their groups' `zeros`, or times their levels: [rows, STEP]."""
    k = start + 4 * tl.arange(0, STEP // 4)[None, :]
    mask = live[:, None] if PADDED % STEP == 0 else live[:, None] & (k < PADDED)
    LOW: tl.constexpr = PACKING.codes.low
    low = _quads(values, rows, start, mask, PITCH, STEP, LOW, PACKING)
    if PACKING.codes.high is not None:
        HIGH: tl.constexpr = PACKING.codes.high
        low |= _quads(values, rows, start, mask, PITCH, STEP, HIGH, PACKING) << PACKING.codes.low.width
    if PACKING.codes.signed:
        low ^= 0x80808080
    if zeros is None:
        offsets = (128 if PACKING.codes.signed else PACKING.codes.zero) * 2.0**-22
    else:
        offsets = spread(zeros * 2.0**-22, STEP // 4)
    even = tl.join(_code_at(low, offsets, 0, PACKING), _code_at(low, offsets, 2, PACKING))
    odd = tl.join(_code_at(low, offsets, 1, PACKING), _code_at(low >> 24, offsets, 0, PACKING))
    return tl.reshape(tl.join(even, odd), (rows.shape[0], STEP))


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
    if PACKING.has_zeros:
        zeros = _zeros(beside, mask, PACKING)
    else:
        zeros: tl.constexpr = None  # type: ignore[no-redef]
    if PACKING.is_plain_nibbles:
        codes, factors = read_nibbles(values, factors, zeros, rows, start, live, PADDED // 2, STRIDES[0], STEP, DTYPE)
    else:
        codes = _codes(values, zeros, rows, start, live, STRIDES[0], PADDED, STEP, PACKING)
        factors *= 2.0**22
        if PACKING.minimum_at is not None:  # No factor can be taken out of these weights.
            minima = _half(blocks + PACKING.minimum_at, mask)
            if PACKING.group_minima is not None:
                GROUP_MINIMA: tl.constexpr = PACKING.group_minima
                minima *= -_read(blocks, group, mask, GROUP_MINIMA).to(tl.float32)
            codes = codes * spread(factors, STEP) + spread(minima, STEP)
            factors = tl.full(factors.shape, 1, tl.float32)
    return codes, factors
