"""Dot products within each 32-bit lane of a register, by the best instruction that the processor has."""

import functools
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from llvmlite.binding import llvm_version_info

from zoo.kernels.cpu.processor import has
from zoo.kernels.cpu.simd import LANES, call

BYTES, HALVES, WORDS = (ir.VectorType(ir.IntType(bits), LANES * 32 // bits) for bits in (8, 16, 32))
FLOATS = ir.VectorType(ir.FloatType(), LANES)

_BITS = LANES * 32
_HAS_VNNI = has("avx512vnni") if _BITS == 512 else has("avxvnni")
# x86 multiplies signed bytes by unsigned ones, and ARM by signed ones. This is the least that an input's byte can be.
LEAST_INPUT = -128 if has("dotprod") else 0
# Products of adjacent bytes and of adjacent halves, summed in pairs; and the look-up of bytes.
_X86_NAMES = None
if _BITS == 512 and has("avx512bw"):
    _X86_NAMES = "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512", "avx512.pshuf.b.512"
elif _BITS == 256 and has("avx2"):
    _X86_NAMES = "avx2.pmadd.ub.sw", "avx2.pmadd.wd", "avx2.pshuf.b"

HAS_BFLOAT16 = _BITS == 512 and has("avx512bf16")
HAS_BYTE_DOT = _HAS_VNNI or has("dotprod")
if HAS_BYTE_DOT:
    INTEGER_INSTRUCTION = "vpdpbusd" if _HAS_VNNI else "sdot"
else:
    INTEGER_INSTRUCTION = "vpmaddubsw" if _X86_NAMES else "pmullw" if has("sse2") else "mul"


def add_product(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """total + a * b for floats, in one instruction where there is one. LLVM has no say in which products it fuses."""
    if isinstance(total, ir.Constant):
        return builder.fadd(builder.fmul(a, b), total)
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, total)


def move_bits(builder: Any, vector: Any, start: int, width: int, place: int) -> Any:
    """Of each byte, `width` bits from bit `start` on, moved to bit `place`. The other bits are zero."""
    if has("gfni") and _X86_NAMES and start != place:  # A matrix of bits does the shift and the mask at once.
        matrix = [1 << start + bit - place if 0 <= bit - place < width else 0 for bit in reversed(range(8))]
        operands = builder.bitcast(vector, BYTES), ir.Constant(BYTES, matrix * (LANES // 2)), ir.IntType(8)(0)
        return call(builder, f"llvm.x86.vgf2p8affineqb.{_BITS}", BYTES, *operands)
    shift = builder.lshr if start > place else builder.shl
    moved = builder.bitcast(shift(builder.bitcast(vector, WORDS), WORDS(abs(start - place))), BYTES)
    return builder.and_(moved, BYTES((1 << width) - 1 << place))


def _parts(builder: Any, vector: Any, narrow: int, signed: bool) -> list[Any]:
    """The low and the high `narrow` bits of each element, as numbers."""
    down, shift = builder.ashr if signed else builder.lshr, vector.type(narrow)
    return [down(builder.shl(vector, shift), shift), down(vector, shift)]


def multiply_bytes(builder: Any, unsigned: Any, signed: Any) -> Any:
    """a[2i] * b[2i] + a[2i + 1] * b[2i + 1] for two registers of bytes. It must fit 16 bits."""
    if _X86_NAMES:
        operands = (builder.bitcast(x, BYTES) for x in (unsigned, signed))
        return call(builder, f"llvm.x86.{_X86_NAMES[0]}", HALVES, *operands)
    a, b = (_parts(builder, builder.bitcast(x, HALVES), 8, sign) for x, sign in ((unsigned, False), (signed, True)))
    return builder.add(*map(builder.mul, a, b))


def add_halves(builder: Any, halves: Any, factor: int = 1) -> Any:
    """`factor` times the sum of the two signed halves of each lane."""
    if _X86_NAMES:
        return call(builder, f"llvm.x86.{_X86_NAMES[1]}", WORDS, halves, HALVES(factor))
    return builder.mul(builder.add(*_parts(builder, builder.bitcast(halves, WORDS), 16, True)), WORDS(factor))


def _dot_instruction(builder: Any, sums: Any, inputs: Any, codes: Any) -> Any:
    name = f"llvm.x86.avx512.vpdpbusd.{_BITS}" if _HAS_VNNI else "llvm.aarch64.neon.sdot.v4i32.v16i8"
    # Before version 22, LLVM declares x86's instruction with operands of words.
    kind = WORDS if _HAS_VNNI and llvm_version_info < (22,) else BYTES
    return call(builder, name, WORDS, sums, builder.bitcast(inputs, kind), builder.bitcast(codes, kind))


class ByteSums:
    """Emits a running sum, in each lane, of four inputs times four signed codes of at most `largest` in size."""

    def __init__(self, builder: Any, largest: int, largest_input: int = 255) -> None:
        self._builder, self._words = builder, WORDS(0)
        # Without a dot instruction, products are summed in 16 bits for as long as they fit. If not even two do, the
        # codes go a nibble at a time.
        self._in_nibbles = 2 * largest * largest_input > 32767
        self._capacity = 32767 // (2 * (15 if self._in_nibbles else largest) * largest_input)
        self._halves: list[Any] = []
        self._count = 0

    def add(self, inputs: Any, codes: Any) -> None:
        builder = self._builder
        if HAS_BYTE_DOT:
            self._words = _dot_instruction(builder, self._words, inputs, codes)
            return
        pieces = _parts(builder, builder.bitcast(codes, BYTES), 4, True) if self._in_nibbles else [codes]
        if self._in_nibbles:
            pieces[0] = builder.and_(pieces[0], BYTES(15))
        products = [multiply_bytes(builder, inputs, piece) for piece in pieces]
        self._halves = list(map(builder.add, self._halves, products)) if self._halves else products
        self._count += 1
        if self._count == self._capacity:
            self._widen()

    def _widen(self) -> None:
        for place, halves in enumerate(self._halves):
            self._words = self._builder.add(self._words, add_halves(self._builder, halves, 16**place))
        self._halves, self._count = [], 0

    def as_floats(self) -> Any:
        self._widen()
        return self._builder.sitofp(self._words, FLOATS)


def sum_of_codes(builder: Any, words: Sequence[Any], largest: int) -> Any:
    """In each lane, the sum of these words' signed bytes, as floats. They are added as bytes while they fit."""
    sums, run = ByteSums(builder, 128, largest_input=1), max(1, 128 // largest)
    for first in range(0, len(words), run):
        vectors = (builder.bitcast(word, BYTES) for word in words[first : first + run])
        sums.add(BYTES(1), functools.reduce(builder.add, vectors))
    return sums.as_floats()


def add_bfloat16_products(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """`sums` plus the products of each lane's two pairs of bfloat16. Only if HAS_BFLOAT16."""
    pairs = ir.VectorType(_BFloat16(), 2 * LANES)
    operands = (builder.bitcast(x, pairs) for x in (a, b))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *operands)


class _BFloat16(ir.Type):
    """LLVM's type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat16)

    def __hash__(self) -> int:
        return hash(_BFloat16)


def look_up_bytes(builder: Any, table: Sequence[int], indices: Any) -> Any:
    """Of a constant table of 16 bytes, the entry at each byte's index."""
    indices, repeated = builder.bitcast(indices, BYTES), ir.Constant(BYTES, list(table) * (LANES // 4))
    if _X86_NAMES:
        return call(builder, f"llvm.x86.{_X86_NAMES[2]}", BYTES, repeated, indices)
    if has("neon"):
        return call(builder, "llvm.aarch64.neon.tbl1.v16i8", BYTES, repeated, indices)
    choices = list(map(BYTES, table))
    for bit in (1, 2, 4, 8):
        is_set = builder.icmp_unsigned("!=", builder.and_(indices, BYTES(bit)), BYTES(0))
        choices = [builder.select(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]
