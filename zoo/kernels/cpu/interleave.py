"""Reading adjacent rows of a weight with one row in each lane."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from zoo.kernels.cpu.dot_products import WORDS
from zoo.kernels.cpu.simd import LANES, emit_prefetch, join, pick

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_BYTE_POINTER = ir.IntType(8).as_pointer()
_LINE = 64  # bytes
_PIECE = 32 if LANES == 16 else 16  # bytes of a row in one load


def _within_quads(builder: Any, a: Any, b: Any, order: Sequence[int]) -> Any:
    """One instruction: the same shuffle in each 128 bits, where 0 to 3 are a's words, and 4 to 7 are b's."""
    return pick(builder, a, b, [quad + i % 4 + i // 4 * LANES for quad in range(0, LANES, 4) for i in order])


class Interleaved:
    """Emits the reads of `nbytes` bytes from each of LANES addresses, and of no byte beyond them."""

    def __init__(self, builder: Any, addresses: Any, offset: Any, nbytes: int, ahead: Any = None) -> None:
        """`addresses` points at LANES integers, and `offset` is added to each.

        `ahead`, if given, is two integers. As the bytes are read, as many are fetched from memory from the first on,
        an address. And the bytes at the second, a distance from each row, are brought into the nearest cache.
        """
        self._builder, self._nbytes, self._ahead = builder, nbytes, ahead
        self._rows = [
            builder.gep(builder.inttoptr(address, _BYTE_POINTER), [offset])
            for address in (builder.load(builder.gep(addresses, [_I64(lane)])) for lane in range(LANES))
        ]
        self._words: dict[int, list[Any]] = {}

    def _piece(self, offset: int) -> tuple[int, int]:
        """The start and size of the bytes that are read together with this one. The last piece may overlap another."""
        start = offset // _PIECE * _PIECE
        size = _PIECE if self._nbytes - start > 16 and self._nbytes >= _PIECE else 16
        start = offset // size * size
        return min(start, max(0, self._nbytes - size)), size

    def at(self, offset: int, size: int = 4) -> Any:
        """In each lane, `size` bytes of its row from `offset` on. Any higher bytes of the lane are unspecified."""
        builder, (start, piece_size) = self._builder, self._piece(offset)
        if start not in self._words:
            self._words[start] = self._read(start, piece_size)
            if self._ahead is not None:
                self._prefetch(start, piece_size)
        index, skipped = divmod(offset - start, 4)
        word, left = builder.lshr(self._words[start][index], WORDS(8 * skipped)), 4 - skipped
        if size <= left:
            return word
        return builder.or_(word, builder.shl(self.at(offset + left, size - left), WORDS(8 * left)))

    def element(self, offset: int, bits: int) -> Any:
        """A vector of integers of so many bits."""
        word = self.at(offset, bits // 8)
        return word if bits == 32 else self._builder.trunc(word, ir.VectorType(ir.IntType(bits), LANES))

    def _prefetch(self, start: int, size: int) -> None:
        builder, (stream, distance), turns = self._builder, self._ahead, _LINE // size
        for line in range(start * LANES, min(self._nbytes, start + size) * LANES, _LINE):
            emit_prefetch(builder, builder.gep(builder.inttoptr(stream, _BYTE_POINTER), [_I64(line)]))
        for row in self._rows[start // size % turns :: turns]:
            emit_prefetch(builder, builder.gep(row, [builder.add(distance, _I64(start))]))

    def _read(self, start: int, size: int) -> list[Any]:
        """Register r takes 16 bytes of rows r, r + 4 and so on, so transposing 4 x 4 squares orders the rows."""
        builder = self._builder
        registers = [self._gather(self._rows[first::4], start, size) for first in range(4)]
        words = []
        for r0, r1, r2, r3 in zip(*registers, strict=True):
            for order in ((0, 4, 1, 5), (2, 6, 3, 7)):
                early, late = _within_quads(builder, r0, r1, order), _within_quads(builder, r2, r3, order)
                words += [_within_quads(builder, early, late, half) for half in ((0, 1, 4, 5), (2, 3, 6, 7))]
        return words

    def _gather(self, rows: Sequence[Any], start: int, size: int) -> list[Any]:
        """For each 16 bytes of a piece, a register with those of every one of these rows."""
        builder, present = self._builder, min(size, self._nbytes)
        kind, parts = ir.VectorType(ir.IntType(8), present), []
        for row in rows:
            raw = builder.load(builder.bitcast(builder.gep(row, [_I64(start)]), kind.as_pointer()), align=1)
            padded = pick(builder, raw, ir.Constant(kind, None), [min(byte, present) for byte in range(size)])
            parts.append(builder.bitcast(padded, ir.VectorType(_I32, size // 4)))
        parts = join(builder, parts, LANES)
        if size == 16:
            return parts
        early, late = parts
        return [
            pick(builder, early, late, [lane // 4 * 8 + half + lane % 4 for lane in range(LANES)]) for half in (0, 4)
        ]
