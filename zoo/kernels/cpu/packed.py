"""The CPU decoder of any `Packing`, written as LLVM IR from its description.

`read` decodes one vector at a column that is known only when the kernel runs. The product with one row of inputs takes
a whole block at a time: all its scales are decoded together, and every shift is a constant.
"""

from typing import Any

from llvmlite import ir
from numba import types

from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.int4 import integer_product
from zoo.kernels.cpu.matrix import row_of
from zoo.kernels.cpu.simd import (
    LANES,
    Floats,
    Pointer,
    Vector,
    at,
    fill,
    load,
    look_up,
    pick,
    prefetch,
    repeat,
    total,
    type_of_float8,
    type_of_float16,
    widen,
)
from zoo.kernels.format import CpuDecoder
from zoo.kernels.packing import ZERO_BITS, Beside, Bits, Float8, Integers, Packing, SixBits

_I8, _I16, _I32, _I64, _F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
_FUSED = ("contract",)
_AHEAD = 2048  # bytes


def _integers(numbers: Any, lanes: int = 0) -> ir.Constant:
    """A vector of these numbers, or of this one in so many lanes."""
    listed = [numbers] * lanes if lanes else list(numbers)
    return ir.Constant(ir.VectorType(_I32, len(listed)), listed)


class _Block:
    """Emits the reads of one block. `first` is always an int64 of the IR, and a multiple of `lanes`."""

    def __init__(self, builder: Any, packing: Packing, values: Any, scales: Any, index: Any, stored: Any) -> None:
        """Block `index` of the row with these values and scales. `stored` is the scales' numba type."""
        self._builder, self._packing, self._stored = builder, packing, stored
        self._bytes = builder.gep(values, [builder.mul(index, _I64(packing.nbytes))])
        self._beside = builder.gep(scales, [builder.mul(index, _I64(packing.scales_per_block))])

    def _load(self, offset: Any, count: int, element: ir.Type = _I8) -> Any:
        address = self._builder.gep(self._bytes, [offset])
        return self._builder.load(self._builder.bitcast(address, ir.VectorType(element, count).as_pointer()), align=1)

    def _unsigned(self, bits: Bits, first: Any, lanes: int) -> Any:
        builder, per_byte = self._builder, 8 // bits.width
        first = builder.add(first, _I64(bits.skip))
        run_start = builder.mul(builder.udiv(first, _I64(bits.span)), _I64(bits.run))
        offset = builder.add(builder.add(run_start, builder.urem(first, _I64(bits.run))), _I64(bits.offset))
        byte_of_lane = [lane // bits.span * bits.run + lane % bits.run for lane in range(lanes)]
        raw = self._load(offset, max(byte_of_lane) + 1)
        wide = builder.zext(pick(builder, raw, raw, byte_of_lane), ir.VectorType(_I32, lanes))
        place = builder.trunc(builder.urem(builder.udiv(first, _I64(bits.run)), _I64(per_byte)), _I32)
        places = builder.add(repeat(builder, place, lanes), _integers(n // bits.run % per_byte for n in range(lanes)))
        shifted = builder.lshr(wide, builder.mul(places, _integers(bits.width, lanes)))
        return builder.and_(shifted, _integers((1 << bits.width) - 1, lanes))

    def _whole_numbers(self, field: Integers, first: Any, lanes: int) -> Any:
        builder = self._builder
        numbers = self._unsigned(field.low, first, lanes)
        if field.high:
            high = builder.shl(self._unsigned(field.high, first, lanes), _integers(field.low.width, lanes))
            numbers = builder.or_(numbers, high)
        if field.signed:
            numbers = builder.sext(builder.trunc(numbers, ir.VectorType(_I8, lanes)), numbers.type)
        return builder.sub(numbers, _integers(field.zero, lanes))

    def _six_bits(self, field: SixBits, first: Any, lanes: int) -> Any:
        builder = self._builder

        def quad(index: int) -> Any:
            raw = self._load(builder.add(builder.urem(first, _I64(4)), _I64(field.offset + 4 * index)), min(4, lanes))
            return builder.zext(pick(builder, raw, raw, [n % 4 for n in range(lanes)]), ir.VectorType(_I32, lanes))

        own = quad(field.half)
        low = builder.and_(builder.lshr(quad(2), _integers(4 * field.half, lanes)), _integers(15, lanes))
        high = builder.and_(builder.lshr(own, _integers(2, lanes)), _integers(48, lanes))
        places = builder.add(repeat(builder, builder.trunc(first, _I32), lanes), _integers(range(lanes)))
        is_early = builder.icmp_unsigned("<", places, _integers(4, lanes))
        return builder.select(is_early, builder.and_(own, _integers(63, lanes)), builder.or_(low, high))

    def _floats(self, field: Integers | SixBits | Float8, first: Any, lanes: int) -> Any:
        builder = self._builder
        if isinstance(field, Float8):
            return widen(builder, self._load(builder.add(first, _I64(field.offset)), lanes), type_of_float8)
        if isinstance(field, SixBits):
            return builder.sitofp(self._six_bits(field, first, lanes), ir.VectorType(_F32, lanes))
        return builder.sitofp(self._whole_numbers(field, first, lanes), ir.VectorType(_F32, lanes))

    def _half(self, offset: int, lanes: int) -> Any:
        raw = self._load(_I64(offset), 1, _I16)
        return widen(self._builder, pick(self._builder, raw, raw, [0] * lanes), type_of_float16)

    def _raw_beside(self, index: int, lanes: int) -> Any:
        return repeat(self._builder, self._builder.load(self._builder.gep(self._beside, [_I64(index)])), lanes)

    def _float_beside(self, index: int, lanes: int) -> Any:
        return widen(self._builder, self._raw_beside(index, lanes), self._stored)

    def _factor(self, lanes: int) -> Any:
        builder, packing = self._builder, self._packing
        if packing.factor_at is None:
            return self._float_beside(0, lanes)
        if not packing.factor_is_exponent:
            return self._half(packing.factor_at, lanes)
        exponent = builder.zext(builder.load(builder.gep(self._bytes, [_I64(packing.factor_at)])), _I32)
        subnormal = builder.shl(builder.add(exponent, _I32(1)), _I32(21))
        normal = builder.shl(builder.sub(exponent, _I32(1)), _I32(23))
        bits = builder.select(builder.icmp_unsigned("<", exponent, _I32(2)), subnormal, normal)
        return repeat(builder, builder.bitcast(bits, _F32), lanes)

    def _zero(self, lanes: int) -> Any:
        if self._packing.beside == Beside.SCALE_AND_ZERO:
            return self._float_beside(1, lanes)
        builder, floats = self._builder, ir.VectorType(_F32, lanes)
        bits = builder.zext(self._raw_beside(0, lanes), ir.VectorType(_I32, lanes))
        steps = builder.sitofp(builder.and_(bits, _integers((1 << ZERO_BITS) - 1, lanes)), floats)
        return builder.fmul(steps, floats(self._packing.zero_step))

    def scales_and_minima(self, first: Any, lanes: int) -> tuple[Any, Any]:
        """Of `lanes` groups from `first`. The minima, which take in any zero points, are None if there are none."""
        builder, packing = self._builder, self._packing
        scales, minima = self._factor(lanes), None
        if packing.group_scales:
            scales = builder.fmul(scales, self._floats(packing.group_scales, first, lanes))
        if packing.beside == Beside.MULTIPLIER_AND_DIVISOR:
            scales = builder.fdiv(scales, self._float_beside(1, lanes))
        elif packing.beside != Beside.NOTHING:
            minima = builder.fmul(builder.fneg(scales), self._zero(lanes))
        if packing.minimum_at is not None:
            minima = self._half(packing.minimum_at, lanes)
            if packing.group_minima:
                minima = builder.fmul(builder.fneg(minima), self._floats(packing.group_minima, first, lanes))
        return scales, minima

    def weights(self, first: Any, scales: Any, minima: Any, group: int) -> Any:
        """The vector of weights from `first`, whose scale and minimum are in lane `group`."""
        builder, packing = self._builder, self._packing
        if packing.levels:
            codes = look_up(builder, packing.levels, self._whole_numbers(packing.codes, first, LANES))
        else:
            codes = self._floats(packing.codes, first, LANES)
        weights = builder.fmul(codes, pick(builder, scales, scales, [group] * LANES), flags=_FUSED)
        if minima is None:
            return weights
        return builder.fadd(weights, pick(builder, minima, minima, [group] * LANES), flags=_FUSED)


def decoder(packing: Packing) -> CpuDecoder:
    size, nbytes = packing.size, packing.nbytes

    @intrinsic
    def vector_at(values: Any, scales: Any, column: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            block = _Block(builder, packing, args[0], args[1], builder.udiv(args[2], _I64(size)), scales.dtype)
            first = builder.urem(args[2], _I64(size))
            return block.weights(first, *block.scales_and_minima(builder.udiv(first, _I64(packing.group)), 1), 0)

        return Vector(LANES)(values, scales, types.int64), emit

    @intrinsic
    def block_products(values: Any, scales: Any, index: Any, x: Any) -> Any:
        """Partial sums of one block's weights times the inputs at `x`."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            block = _Block(builder, packing, args[0], args[1], args[2], scales.dtype)
            terms = block.scales_and_minima(_I64(0), size // packing.group)
            inputs = builder.bitcast(args[3], ir.VectorType(_F32, LANES).as_pointer())
            sums = None
            for vector, first in enumerate(range(0, size, LANES)):
                weights = block.weights(_I64(first), *terms, first // packing.group)
                products = builder.fmul(
                    weights, builder.load(builder.gep(inputs, [_I64(vector)]), align=4), flags=_FUSED
                )
                sums = products if sums is None else builder.fadd(sums, products, flags=_FUSED)
            return sums

        return Vector(LANES)(values, scales, types.int64, x), emit

    def read(values: Pointer, scales: Pointer, column: int, left: int) -> Floats:
        return vector_at(values, scales, column)

    def multiply_blocks(
        x: Pointer, values: Pointer, scales: Pointer, first: int, count: int, depth: int, sums: Pointer
    ) -> None:
        blocks = depth // size
        for n in range(count):
            row = row_of(values, scales, first + n, depth)
            products = fill(0.0)
            for index in range(blocks):
                for line in range(0, nbytes, 64):
                    prefetch(row[0], index * nbytes + line + _AHEAD)
                products += block_products(row[0], row[1], index, at(x, index * size))
            for k in range(blocks * size, depth, LANES):
                products += load(x, k, depth - k) * vector_at(row[0], row[1], k)
            sums[n] = total(products)

    return CpuDecoder(read, integer_product(packing) if packing.is_plain_nibbles else multiply_blocks)
