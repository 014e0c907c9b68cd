"""Unpacking a chunk of any `Packing` into signed bytes and their scales, with one row of the weight in each lane.

Once the rows are interleaved, every field of a block is a shift and a mask of whole vectors.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from zoo.kernels.cpu.block_scales import BlockReader
from zoo.kernels.cpu.dot_products import (
    BYTES,
    FLOATS,
    HAS_BYTE_DOT,
    WORDS,
    add_product,
    look_up_bytes,
    move_bits,
    sum_of_codes,
)
from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.interleave import Interleaved
from zoo.kernels.cpu.simd import LANES, pick, type_of_float8, vector_at, widen
from zoo.kernels.cpu.strip_layout import (
    CHUNK,
    CODE_WORDS,
    MINIMA,
    SCALED_CODE_SUM,
    SCALES,
    STEP,
    STRIP,
    VECTORS,
    WEIGHT_WORDS,
)
from zoo.kernels.packing import Bits, Float8, Integers, Packing, SixBits

_I64 = ir.IntType(64)


def _middle(packing: Packing) -> int:
    return 1 << packing.codes.width - 1


def _subtracted(packing: Packing) -> int:
    """What unpacking takes off a code. Around zero, more products fit 16 bits, and 8 bits fit a signed byte."""
    if packing.codes.zero or packing.codes.signed or packing.codes.width == 8 or not HAS_BYTE_DOT:
        return _middle(packing)
    return 0


def largest_code(packing: Packing) -> int:
    """A bound on unpacked codes: they are at least its negative, and less than it."""
    return max(map(abs, packing.levels)) + 1 if packing.levels else 2 * _middle(packing) - _subtracted(packing)


def _excess(packing: Packing) -> int:
    """By how much a code's true value exceeds the unpacked one."""
    return 0 if packing.levels or packing.codes.signed else _subtracted(packing) - packing.codes.zero


def has_minima(packing: Packing) -> bool:
    return packing.minimum_at is not None or packing.has_zeros or _excess(packing) != 0


def scales_per_step(packing: Packing) -> int:
    return max(1, STEP // packing.group)


def _column(packing: Packing, word: int, byte: int) -> int:
    """Which column of a step lies in this byte of this word, once it is unpacked."""
    return word // 2 * 8 + 2 * byte + word % 2 if packing.has_paired_nibbles else 4 * word + byte


class _Block(BlockReader):
    """Emits the reads of one block in each of LANES rows."""

    def __init__(
        self, builder: Any, packing: Packing, stored: Any, values: Interleaved, scales: Interleaved, index: int
    ) -> None:
        super().__init__(builder, packing, stored, LANES)
        self._values, self._start = values, index * packing.nbytes
        self._scales, self._first_scale = scales, index * packing.scales_per_block

    def raw(self, offset: int, bits: int) -> Any:
        return self._values.element(self._start + offset, bits)

    def raw_beside(self, index: int) -> Any:
        bits = self.stored.bitwidth
        raw = self._scales.element((self._first_scale + index) * bits // 8, bits)
        return self.builder.bitcast(raw, FLOATS) if bits == 32 else raw

    def _bits(self, offset: int, shift: int, width: int) -> Any:
        shifted = self.builder.lshr(self._values.at(self._start + offset, 1), WORDS(shift))
        return self.builder.and_(shifted, WORDS((1 << width) - 1))

    def group_floats(self, field: Integers | SixBits | Float8, group: int) -> Any:
        builder = self.builder
        if isinstance(field, Float8):
            return widen(builder, self.raw(field.offset + group, 8), type_of_float8)
        if isinstance(field, SixBits):
            own, nibbles = (self._values.at(self._start + field.offset + 4 * quad) for quad in (field.half, 2))
            four = move_bits(builder, own, 0, 6, 0)
            if group >= 4:
                four = builder.or_(move_bits(builder, nibbles, 4 * field.half, 4, 0), move_bits(builder, own, 6, 2, 4))
            alone = [lane * 4 + group % 4 if not byte else BYTES.count for lane in range(LANES) for byte in range(4)]
            return builder.sitofp(builder.bitcast(pick(builder, four, BYTES(0), alone), WORDS), FLOATS)
        numbers = self._bits(*field.low.place(group), field.low.width)
        if field.high:
            high = self._bits(*field.high.place(group), field.high.width)
            numbers = builder.or_(numbers, builder.shl(high, WORDS(field.low.width)))
        if field.signed:
            numbers = builder.ashr(builder.shl(numbers, WORDS(32 - field.width)), WORDS(32 - field.width))
        return builder.sitofp(builder.sub(numbers, WORDS(field.zero)), FLOATS)

    def _four(self, bits: Bits, first: int, place: int = 0) -> Any:
        """A field of the four codes that begin with `first`, one in each byte, from bit `place` of it on."""
        builder, (offset, shift) = self.builder, bits.place(first)
        if bits.width == bits.run == 1:  # The product has a copy of the four bits every seven places.
            word, shift = builder.mul(self._bits(offset, shift, 4), WORDS(0x00204081)), 0
        else:
            word = self._values.at(self._start + offset)
        return move_bits(builder, word, shift, bits.width, place)

    def codes(self, first: int) -> Any:
        """Four unpacked codes in each lane."""
        builder, packing, field = self.builder, self.packing, self.packing.codes
        codes = self._four(field.low, first)
        if field.high:
            codes = builder.or_(codes, self._four(field.high, first, field.low.width))
        if packing.levels:
            return builder.bitcast(look_up_bytes(builder, packing.levels, codes), WORDS)
        if field.signed:
            codes = builder.xor(codes, BYTES(_middle(packing)))
        return builder.bitcast(builder.sub(codes, BYTES(_subtracted(packing))), WORDS)


def _place(builder: Any, buffer: Any, word: int, kind: ir.VectorType) -> Any:
    return vector_at(builder, buffer, word * VECTORS, kind)


def unpacked_steps(
    builder: Any, values: Any, scales: Any, addresses: Any, chunk: Any, ahead: Any
) -> Iterator[dict[int, Any]]:
    """Emits each step of a chunk of LANES rows, and yields its vectors by their places in `strip_layout.py`.

    `values` and `scales` are numba's types. `addresses` points at those of the rows' values and, STRIP places later,
    those of their scales. `ahead` is for the values, as `Interleaved` takes it.
    """
    packing = values.format.integer_packing
    blocks, halves = CHUNK // packing.size, scales_per_step(packing)
    value_bytes, scale_bytes = blocks * packing.nbytes, blocks * packing.scales_per_block * scales.dtype.bitwidth // 8
    ahead = cgutils.unpack_tuple(builder, ahead)
    scale_addresses = builder.gep(addresses, [_I64(STRIP)])
    value_reader = Interleaved(builder, addresses, builder.mul(chunk, _I64(value_bytes)), value_bytes, ahead)
    scale_reader = Interleaved(builder, scale_addresses, builder.mul(chunk, _I64(scale_bytes)), scale_bytes)
    for column in range(0, CHUNK, STEP):
        index, first = divmod(column, packing.size)
        block = _Block(builder, packing, scales.dtype, value_reader, scale_reader, index)
        codes = [block.codes(first + _column(packing, word, 0)) for word in range(CODE_WORDS)]
        words, run = {**dict(enumerate(codes)), SCALED_CODE_SUM: FLOATS(-0.0)}, CODE_WORDS // halves
        for half in range(halves):
            scale, minimum = block.scales_and_minima(first // packing.group + half)
            words[SCALES + half] = scale
            code_sum = sum_of_codes(builder, codes[half * run : (half + 1) * run], largest_code(packing))
            words[SCALED_CODE_SUM] = add_product(builder, words[SCALED_CODE_SUM], scale, code_sum)
            if _excess(packing):
                minimum = add_product(builder, minimum or FLOATS(-0.0), scale, FLOATS(_excess(packing)))
            if minimum:
                words[MINIMA + half] = minimum
        yield words


@intrinsic
def unpack_integers(values: Any, scales: Any, addresses: Any, chunk: Any, ahead: Any, buffer: Any) -> Any:
    """Fill one vector's share of `buffer` with `unpacked_steps`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for step, words in enumerate(unpacked_steps(builder, values, scales, *args[2:5])):
            for word, vector in words.items():
                builder.store(vector, _place(builder, args[5], step * WEIGHT_WORDS + word, vector.type))

    return types.void(values, scales, addresses, types.int64, ahead, buffer), emit


@intrinsic
def widen_integers(values: Any, step: Any, target: Any) -> Any:
    """One vector's share of one step that `unpack_integers` wrote, as floats [STEP, STRIP]."""
    packing = values.format.integer_packing

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def read(word: int, kind: ir.VectorType) -> Any:
            return builder.load(_place(builder, args[1], word, kind))

        for word in range(CODE_WORDS):
            half = word * scales_per_step(packing) // CODE_WORDS
            codes, scale = read(word, WORDS), read(SCALES + half, FLOATS)
            minimum = read(MINIMA + half, FLOATS) if has_minima(packing) else FLOATS(-0.0)
            for byte in range(4):
                code = builder.sitofp(builder.ashr(builder.shl(codes, WORDS(24 - 8 * byte)), WORDS(24)), FLOATS)
                weight = add_product(builder, minimum, code, scale)
                builder.store(weight, _place(builder, args[2], _column(packing, word, byte), FLOATS))

    return types.void(values, step, target), emit
