"""The scale and the minimum of each group of a `Packing`'s block, as LLVM IR, for either way of reading blocks."""

from typing import Any

from llvmlite import ir

from zoo.kernels.cpu.simd import type_of_float16, widen
from zoo.kernels.packing import ZERO_BITS, Beside, Float8, Integers, Packing, SixBits


class BlockReader:
    """Gives vectors of `lanes` numbers. A subclass decides whether those are a block's groups, or rows."""

    def __init__(self, builder: Any, packing: Packing, stored: Any, lanes: int) -> None:
        """`stored` is the numba type of the scales that lie beside the blocks."""
        self.builder, self.packing, self.stored, self.lanes = builder, packing, stored, lanes
        self._words, self._floats = ir.VectorType(ir.IntType(32), lanes), ir.VectorType(ir.FloatType(), lanes)

    def raw(self, offset: int, bits: int) -> Any:
        """The integer of so many bits at this byte of the block."""
        raise NotImplementedError

    def raw_beside(self, index: int) -> Any:
        """One of the block's elements in the tensor of scales."""
        raise NotImplementedError

    def group_floats(self, field: Integers | SixBits | Float8, group: Any) -> Any:
        """A field that has a number for each group."""
        raise NotImplementedError

    def _half(self, offset: int) -> Any:
        return widen(self.builder, self.raw(offset, 16), type_of_float16)

    def _beside(self, index: int) -> Any:
        return widen(self.builder, self.raw_beside(index), self.stored)

    def _factor(self) -> Any:
        builder, packing, words = self.builder, self.packing, self._words
        if packing.factor_at is None:
            return self._beside(0)
        if not packing.factor_is_exponent:
            return self._half(packing.factor_at)
        exponent = builder.zext(self.raw(packing.factor_at, 8), words)
        subnormal = builder.shl(builder.add(exponent, words(1)), words(21))
        normal = builder.shl(builder.sub(exponent, words(1)), words(23))
        bits = builder.select(builder.icmp_unsigned("<", exponent, words(2)), subnormal, normal)
        return builder.bitcast(bits, self._floats)

    def _zero(self) -> Any:
        if self.packing.beside == Beside.SCALE_AND_ZERO:
            return self._beside(1)
        builder = self.builder
        bits = builder.and_(builder.zext(self.raw_beside(0), self._words), self._words((1 << ZERO_BITS) - 1))
        return builder.fmul(builder.sitofp(bits, self._floats), self._floats(self.packing.zero_step))

    def scales_and_minima(self, group: Any) -> tuple[Any, Any]:
        """The minima, which take in any zero points, are None if there are none."""
        builder, packing = self.builder, self.packing
        scales, minima = self._factor(), None
        if packing.group_scales:
            scales = builder.fmul(scales, self.group_floats(packing.group_scales, group))
        if packing.beside == Beside.MULTIPLIER_AND_DIVISOR:
            scales = builder.fdiv(scales, self._beside(1))
        elif packing.has_zeros:
            minima = builder.fmul(builder.fneg(scales), self._zero())
        if packing.minimum_at is not None:
            minima = self._half(packing.minimum_at)
            if packing.group_minima:
                minima = builder.fmul(builder.fneg(minima), self.group_floats(packing.group_minima, group))
        return scales, minima
