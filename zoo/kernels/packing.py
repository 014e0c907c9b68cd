"""A description of how a block of weights is packed into bytes, and the reference decoder of any such description.

Every weight is (code - zero) * scale + minimum. A `Packing` says where in a block each of those lies. The CPU kernels
(`cpu/packed.py`) and the Triton kernels (`gpu/packed.py`) are compiled from the same description.
"""

import enum
import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

ZERO_BITS = 6  # of a scale that has its zero point inside
AFFINE_GROUP = 64  # the weights that share such a scale, in the formats that zoo encodes


@dataclass(frozen=True)
class Bits:
    """Unsigned integers of `width` bits, from byte `offset` of a block on.

    The first `run` of them take the lowest bits of `run` adjacent bytes, the next `run` take the next bits of the same
    bytes, and so on until those bytes are full. The first `skip` belong to something else.
    """

    offset: int
    width: int
    run: int = 1
    skip: int = 0

    @property
    def span(self) -> int:
        """How many integers `run` bytes hold."""
        return self.run * 8 // self.width

    def place(self, index: int) -> tuple[int, int]:
        """The byte that holds this integer, and the bit at which it begins."""
        runs, within = divmod(index + self.skip, self.span)
        return self.offset + runs * self.run + within % self.run, within // self.run * self.width


@dataclass(frozen=True)
class Integers:
    """Integers with the bits of `low` and above those of `high`, less `zero`. `signed` ones are two's complement."""

    kind: ClassVar[str] = "integers"  # Triton cannot ask for a class.
    low: Bits
    high: Bits | None = None
    zero: int = 0
    signed: bool = False

    @property
    def width(self) -> int:
        return self.low.width + (self.high.width if self.high else 0)


@dataclass(frozen=True)
class SixBits:
    """One `half` of the 16 integers of six bits that llama.cpp keeps in 12 bytes.

    Bytes 4 * half to 4 * half + 3 hold the first four, and above them the top two bits of the other four. The low bits
    of those are one nibble each of bytes 8 to 11.
    """

    kind: ClassVar[str] = "six bits"
    offset: int
    half: int


@dataclass(frozen=True)
class Float8:
    """Bytes that are e4m3 floats."""

    kind: ClassVar[str] = "float8"
    offset: int


class Beside(enum.StrEnum):
    """What the tensor of scales holds for each block."""

    NOTHING = enum.auto()
    SCALE = enum.auto()
    SCALE_AND_ZERO = enum.auto()
    SCALE_WITH_ZERO_INSIDE = enum.auto()  # An fp16 whose last ZERO_BITS are also the zero, as a share of all codes.
    MULTIPLIER_AND_DIVISOR = enum.auto()  # of the groups' scales


@dataclass(frozen=True)
class Packing:
    """`size` adjacent weights of a row in `nbytes` bytes. Each `group` of them shares a scale and a minimum.

    levels: 16 signed bytes, of which a code is the index.
    factor_at: the byte of an fp16 that multiplies `group_scales`; with `factor_is_exponent`, of e in 2^(e - 128).
    minimum_at: the byte of an fp16 that is the minimum or, times `group_minima`, its negative.
    """

    size: int
    nbytes: int
    codes: Integers
    _: KW_ONLY
    group: int
    levels: tuple[int, ...] | None = None
    factor_at: int | None = None
    factor_is_exponent: bool = False
    group_scales: Integers | SixBits | Float8 | None = None
    minimum_at: int | None = None
    group_minima: Integers | SixBits | None = None
    beside: Beside = Beside.NOTHING

    @property
    def scales_per_block(self) -> int:
        return {Beside.NOTHING: 0, Beside.SCALE: 1, Beside.SCALE_WITH_ZERO_INSIDE: 1}.get(self.beside, 2)

    @property
    def zero_step(self) -> float:
        """What the last bit of a zero that is inside its scale is worth."""
        return 2.0 ** (self.codes.width - ZERO_BITS)

    @property
    def is_plain_nibbles(self) -> bool:
        """Whether a row is nothing but codes of four bits in their order, for which both backends have a faster way."""
        return self.codes == Integers(Bits(0, 4)) and 2 * self.nbytes == self.size and not self.levels

    @property
    def has_paired_nibbles(self) -> bool:
        """Whether each byte holds two adjacent codes."""
        return (self.codes.low.width, self.codes.low.run, self.codes.high) == (4, 1, None)

    @property
    def unpacks_to_bytes(self) -> bool:
        """Whether the CPU can take its codes four at a time from a word, which its products in integers need."""
        fields = filter(None, (self.codes.low, self.codes.high))
        in_fours = all(not bits.skip % 4 and (not bits.run % 4 or bits.width == bits.run == 1) for bits in fields)
        return 32 <= self.size <= 256 and self.group >= 16 and (in_fours or self.has_paired_nibbles)

    @property
    def alignment(self) -> int:
        """The bytes, up to four, that every block's codes begin at a multiple of."""
        return math.gcd(4, self.nbytes, *(bits.offset for bits in (self.codes.low, self.codes.high) if bits))

    @property
    def has_zeros(self) -> bool:
        return self.beside in (Beside.SCALE_AND_ZERO, Beside.SCALE_WITH_ZERO_INSIDE)

    @property
    def early_levels(self) -> int:
        """The first eight levels as one word, so that looking one up needs no table in memory."""
        return _as_word((self.levels or ())[:8])

    @property
    def late_levels(self) -> int:
        return _as_word((self.levels or ())[8:])

    def decode(self, values: Tensor, scales: Tensor) -> Tensor:
        blocks = values.unflatten(-1, (-1, self.nbytes))
        beside = scales.unflatten(-1, (blocks.shape[-2], self.scales_per_block))
        groups = self.size // self.group
        codes = _read(blocks, self.codes, self.size)
        if self.levels:
            words = torch.where(codes < 8, self.early_levels, self.late_levels)
            codes = (words >> (codes & 7) * 8).to(torch.int8)
        weights = codes.float().unflatten(-1, (groups, self.group))

        if self.beside == Beside.SCALE_AND_ZERO:
            weights = weights - beside[..., 1:, None].float()
        elif self.beside == Beside.SCALE_WITH_ZERO_INSIDE:
            weights = weights - (beside.view(torch.int16)[..., None] & (1 << ZERO_BITS) - 1) * self.zero_step
        scale = beside[..., :1].float() if self.factor_at is None else self._factor(blocks, self.factor_at)
        if self.group_scales:
            scale = scale * _read(blocks, self.group_scales, groups).float()
        if self.beside == Beside.MULTIPLIER_AND_DIVISOR:
            scale = scale / beside[..., 1:].float()
        weights = weights * scale[..., None]
        if self.minimum_at is not None:
            minimum = _half(blocks, self.minimum_at)
            if self.group_minima:
                minimum = -minimum * _read(blocks, self.group_minima, groups)
            weights = weights + minimum[..., None]
        return weights.flatten(-3)

    def _factor(self, blocks: Tensor, offset: int) -> Tensor:
        if not self.factor_is_exponent:
            return _half(blocks, offset)
        exponent = blocks[..., offset : offset + 1].int()
        return torch.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).view(torch.float32)

    def write_codes(self, values: Tensor, codes: Tensor) -> None:
        """Put uint8 codes [..., K] in their places among `values`. K is a whole number of blocks."""
        blocks, codes = values.unflatten(-1, (-1, self.nbytes)), codes.unflatten(-1, (-1, self.size))
        for bits in filter(None, (self.codes.low, self.codes.high)):
            first, *others = (codes & (1 << bits.width) - 1).unflatten(-1, (-1, 8 // bits.width, bits.run)).unbind(-2)
            for place, other in enumerate(others, 1):
                first = first | other << place * bits.width
            blocks[..., bits.offset : bits.offset + self.size * bits.width // 8] = first.flatten(-2)
            codes = codes >> bits.width


def _as_word(levels: tuple[int, ...]) -> int:
    return int.from_bytes(bytes(level & 255 for level in levels), "little", signed=True)


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[..., offset : offset + 2].contiguous().view(torch.float16).float()


def _unsigned(blocks: Tensor, bits: Bits, count: int) -> Tensor:
    raw = blocks[..., bits.offset : bits.offset + math.ceil((bits.skip + count) / bits.span) * bits.run]
    if bits.width == 8:
        return raw
    shifts = torch.arange(0, 8, bits.width, dtype=torch.uint8, device=blocks.device)[:, None]
    numbers = raw.unflatten(-1, (-1, 1, bits.run)) >> shifts & (1 << bits.width) - 1
    return numbers.flatten(-3)[..., bits.skip : bits.skip + count]


def _read(blocks: Tensor, field: Integers | SixBits | Float8, count: int) -> Tensor:
    """The first `count` numbers of a field, for each block."""
    if isinstance(field, Float8):
        return blocks[..., field.offset : field.offset + count].view(torch.float8_e4m3fn)
    if isinstance(field, SixBits):
        quads = blocks[..., field.offset : field.offset + 12].unflatten(-1, (3, 4))
        first, nibbles = quads[..., field.half, :], quads[..., 2, :] >> 4 * field.half & 15
        return torch.cat([first & 63, nibbles | first >> 6 << 4], -1)
    numbers = _unsigned(blocks, field.low, count)
    if field.high:
        numbers = numbers | _unsigned(blocks, field.high, count) << field.low.width
    if field.signed and field.width < 8:
        numbers = (numbers << 8 - field.width).view(torch.int8) >> 8 - field.width
    return numbers.view(torch.int8) - field.zero if field.signed or field.zero else numbers
