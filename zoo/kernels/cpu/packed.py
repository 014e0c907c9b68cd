"""The CPU decoder of any `Packing`, written as LLVM IR from its description.

`read` decodes one vector at a column that is known only when the kernel runs. The product with one row of inputs takes
a whole block at a time: all its scales are decoded together, and every shift is a constant.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types

from zoo.kernels.cpu.block_scales import BlockReader
from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.int4 import integer_product
from zoo.kernels.cpu.matrix import row_of
from zoo.kernels.cpu.simd import (
    FUSED,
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
    widen,
)
from zoo.kernels.format import CpuDecoder
from zoo.kernels.packing import Bits, Float8, Integers, Packing, SixBits

_I8, _I32, _I64, _F32 = *map(ir.IntType, (8, 32, 64)), ir.FloatType()
_AHEAD = 2048  # bytes


def _integers(numbers: Any, lanes: int = 0) -> ir.Constant:
    """A vector of these numbers, or of this one in so many lanes."""
    listed = [numbers] * lanes if lanes else list(numbers)
    return ir.Constant(ir.VectorType(_I32, len(listed)), listed)


class _Block(BlockReader):
    """Emits the reads of one block. `first` is always an int64 of the IR, and a multiple of `lanes`."""

    def __init__(
        self, builder: Any, packing: Packing, stored: Any, lanes: int, pointers: Sequence[Any], index: Any
    ) -> None:
        """Block `index` of the row with these pointers to values and scales. `lanes` groups are decoded at a time."""
        super().__init__(builder, packing, stored, lanes)
        self._bytes = builder.gep(pointers[0], [builder.mul(index, _I64(packing.nbytes))])
        self._scales = builder.gep(pointers[1], [builder.mul(index, _I64(packing.scales_per_block))])

    def _load(self, offset: Any, count: int, element: ir.Type = _I8) -> Any:
        address = self.builder.gep(self._bytes, [offset])
        return self.builder.load(self.builder.bitcast(address, ir.VectorType(element, count).as_pointer()), align=1)

    def _unsigned(self, bits: Bits, first: Any, lanes: int) -> Any:
        builder, per_byte = self.builder, 8 // bits.width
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
        builder = self.builder
        numbers = self._unsigned(field.low, first, lanes)
        if field.high:
            high = builder.shl(self._unsigned(field.high, first, lanes), _integers(field.low.width, lanes))
            numbers = builder.or_(numbers, high)
        if field.signed:
            numbers = builder.sext(builder.trunc(numbers, ir.VectorType(_I8, lanes)), numbers.type)
        return builder.sub(numbers, _integers(field.zero, lanes))

    def _six_bits(self, field: SixBits, first: Any, lanes: int) -> Any:
        builder = self.builder

        def quad(index: int) -> Any:
            raw = self._load(builder.add(builder.urem(first, _I64(4)), _I64(field.offset + 4 * index)), min(4, lanes))
            return builder.zext(pick(builder, raw, raw, [n % 4 for n in range(lanes)]), ir.VectorType(_I32, lanes))

        own = quad(field.half)
        low = builder.and_(builder.lshr(quad(2), _integers(4 * field.half, lanes)), _integers(15, lanes))
        high = builder.and_(builder.lshr(own, _integers(2, lanes)), _integers(48, lanes))
        places = builder.add(repeat(builder, builder.trunc(first, _I32), lanes), _integers(range(lanes)))
        is_early = builder.icmp_unsigned("<", places, _integers(4, lanes))
        return builder.select(is_early, builder.and_(own, _integers(63, lanes)), builder.or_(low, high))

    def _numbers(self, field: Integers | SixBits | Float8, first: Any, lanes: int) -> Any:
        builder = self.builder
        if isinstance(field, Float8):
            return widen(builder, self._load(builder.add(first, _I64(field.offset)), lanes), type_of_float8)
        if isinstance(field, SixBits):
            return builder.sitofp(self._six_bits(field, first, lanes), ir.VectorType(_F32, lanes))
        return builder.sitofp(self._whole_numbers(field, first, lanes), ir.VectorType(_F32, lanes))

    def group_floats(self, field: Integers | SixBits | Float8, group: Any) -> Any:
        return self._numbers(field, group, self.lanes)

    def raw(self, offset: int, bits: int) -> Any:
        raw = self._load(_I64(offset), 1, ir.IntType(bits))
        return pick(self.builder, raw, raw, [0] * self.lanes)

    def raw_beside(self, index: int) -> Any:
        return repeat(self.builder, self.builder.load(self.builder.gep(self._scales, [_I64(index)])), self.lanes)

    def weights(self, first: Any, scales: Any, minima: Any, group: int) -> Any:
        """The vector of weights from `first`, whose scale and minimum are in lane `group`."""
        builder, packing = self.builder, self.packing
        if packing.levels:
            codes = look_up(builder, packing.levels, self._whole_numbers(packing.codes, first, LANES))
        else:
            codes = self._numbers(packing.codes, first, LANES)
        weights = builder.fmul(codes, pick(builder, scales, scales, [group] * LANES), flags=FUSED)
        if minima is None:
            return weights
        return builder.fadd(weights, pick(builder, minima, minima, [group] * LANES), flags=FUSED)


def decoder(packing: Packing) -> CpuDecoder:
    size, nbytes = packing.size, packing.nbytes

    @intrinsic
    def vector_at(values: Any, scales: Any, column: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            block = _Block(builder, packing, scales.dtype, 1, args[:2], builder.udiv(args[2], _I64(size)))
            first = builder.urem(args[2], _I64(size))
            return block.weights(first, *block.scales_and_minima(builder.udiv(first, _I64(packing.group))), 0)

        return Vector(LANES)(values, scales, types.int64), emit

    @intrinsic
    def block_products(values: Any, scales: Any, index: Any, x: Any) -> Any:
        """Partial sums of one block's weights times the inputs at `x`."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            block = _Block(builder, packing, scales.dtype, size // packing.group, args[:2], args[2])
            terms = block.scales_and_minima(_I64(0))
            inputs = builder.bitcast(args[3], ir.VectorType(_F32, LANES).as_pointer())
            sums = None
            for vector, first in enumerate(range(0, size, LANES)):
                weights = block.weights(_I64(first), *terms, first // packing.group)
                products = builder.fmul(
                    weights, builder.load(builder.gep(inputs, [_I64(vector)]), align=4), flags=FUSED
                )
                sums = products if sums is None else builder.fadd(sums, products, flags=FUSED)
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
