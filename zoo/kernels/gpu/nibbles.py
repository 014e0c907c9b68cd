"""Rows of four-bit codes in their order, as floats.

Converting an integer is slow, so a code is read as part of a float. FLIP is 8 for signed codes, whose top bit is then
turned over, which adds 8. It is 0 for unsigned ones.
"""

import triton
import triton.language as tl

from zoo.kernels.gpu.matrix import load_values


@triton.jit
def _as_halves(pairs: tl.tensor, FLIP: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A byte's two codes become the two halves of a word, so that each instruction serves both."""
    BASE: tl.constexpr = 128 if tl.bfloat16 == DTYPE else 1024  # The float whose last bit is worth 1.
    BITS: tl.constexpr = (0x43004300 if tl.bfloat16 == DTYPE else 0x64006400) + FLIP * 0x10001  # BASE + FLIP, twice
    word = pairs.to(tl.uint32) * 0x1001 & 0x000F000F ^ BITS
    return tl.interleave(word.to(tl.uint16), (word >> 16).to(tl.uint16)).to(DTYPE, bitcast=True) - (BASE + FLIP)


@triton.jit
def _code_at(words: tl.tensor, zeros: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """2^-22 times a code, less `zeros`. Left where it is among a word's low 24 bits, a code is a tiny float."""
    tiny = (words & 15 << 4 * PLACE).to(tl.float32, bitcast=True)
    return tiny * 2.0 ** (127 - 4 * PLACE) - zeros


@triton.jit
def _as_singles(low: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """The same for all eight codes of each word."""
    high = low >> 16
    first = tl.join(_code_at(low, zeros, 0), _code_at(high, zeros, 0))
    second = tl.join(_code_at(low, zeros, 1), _code_at(high, zeros, 1))
    third = tl.join(_code_at(low, zeros, 2), _code_at(high, zeros, 2))
    fourth = tl.join(_code_at(low, zeros, 3), _code_at(high, zeros, 3))
    return tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), (low.shape[0], 8 * low.shape[1]))


@triton.jit
def spread(by_run: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """[rows, runs] to [rows, COLUMNS], with each value repeated over its run."""
    SHAPE: tl.constexpr = (by_run.shape[0], by_run.shape[1], COLUMNS // by_run.shape[1])
    return tl.reshape(tl.broadcast_to(by_run[:, :, None], SHAPE), (by_run.shape[0], COLUMNS))


@triton.jit
def read_nibbles(
    values: tl.tensor, factors: tl.tensor, zeros: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
    BYTES: tl.constexpr, PITCH: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """What a decoder returns, for rows of BYTES bytes that lie PITCH apart. With no `zeros`, the codes are signed."""
    if tl.float32 == DTYPE:
        as_words = values.to(tl.pointer_type(tl.uint32))
        words = load_values(as_words, rows, start // 8, live, BYTES // 4, (PITCH // 4, 1), STEP // 8)
        if zeros is None:
            codes = _as_singles(words ^ 0x88888888, 8 * 2.0**-22)
        else:
            codes = _as_singles(words, spread(zeros * 2.0**-22, STEP // 8))
        factors *= 2.0**22
    else:
        pairs = load_values(values, rows, start // 2, live, BYTES, (PITCH, 1), STEP // 2)
        codes = _as_halves(pairs, 8 if zeros is None else 0, DTYPE)
        if zeros is not None:
            codes -= spread(zeros.to(DTYPE), STEP)
    return codes, factors
