"""int4: two signed 4-bit codes in a byte, the first in the low bits, and a scale for each 32 weights of a row."""

from typing import Any

import torch
from torch import Tensor

from zoo.kernels.format import CpuDecoder, Format, apply_scales, register_format

BLOCK = (1, 32)


def decode(values: Tensor, scales: Tensor) -> Tensor:
    signed = values.view(torch.int8)
    codes = torch.stack([signed << 4, signed], dim=-1).flatten(-2) >> 4
    return apply_scales(codes, scales, BLOCK)


def encode(values: Tensor, scales: Tensor, weight: Tensor) -> None:
    from zoo.kernels.cpu.quantize import round_to_integers

    round_to_integers(values, scales, weight, bits=4)


def cpu_decoder() -> CpuDecoder:
    from zoo.kernels.cpu.int4 import multiply_as_integers
    from zoo.kernels.cpu.simd import Floats, Pointer, load_nibbles, splat

    def read_int4(values: Pointer, scales: Pointer, column: int, left: int) -> Floats:
        return load_nibbles(values, column) * splat(scales, column >> 5)

    return CpuDecoder(read_int4, multiply_as_integers)


def gpu_decoder() -> Any:
    global tl, as_halves, as_singles, code_at, load_scales, load_values  # Triton's interpreter finds only global names.
    import triton
    import triton.language as tl

    from zoo.kernels.gpu.matrix import load_scales, load_values

    # Converting an integer is slow. So a code's sign is flipped, which adds 8, and it is read as part of a float.

    @triton.jit
    def as_halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
        """A byte's two codes become the two halves of a word, so that each instruction serves both."""
        BASE: tl.constexpr = 128 if tl.bfloat16 == DTYPE else 1024  # The float whose last bit is worth 1.
        BITS: tl.constexpr = 0x43084308 if tl.bfloat16 == DTYPE else 0x64086408  # BASE + 8, twice
        word = pairs.to(tl.uint32) * 0x1001 & 0x000F000F ^ BITS
        return tl.interleave(word.to(tl.uint16), (word >> 16).to(tl.uint16)).to(DTYPE, bitcast=True) - (BASE + 8)

    @triton.jit
    def code_at(words: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
        """2^-22 times a code. Left where it is among a word's low 24 bits, it is a tiny float."""
        tiny = (words & 15 << 4 * PLACE).to(tl.float32, bitcast=True)
        return tiny * 2.0 ** (127 - 4 * PLACE) - 8 * 2.0**-22

    @triton.jit
    def as_singles(words: tl.tensor) -> tl.tensor:
        """2^-22 times the eight codes of each word."""
        low = words ^ 0x88888888
        high = low >> 16
        even = tl.join(tl.join(code_at(low, 0), code_at(high, 0)), tl.join(code_at(low, 2), code_at(high, 2)))
        odd = tl.join(tl.join(code_at(low, 1), code_at(high, 1)), tl.join(code_at(low, 3), code_at(high, 3)))
        return tl.reshape(tl.join(even, odd), (words.shape[0], 8 * words.shape[1]))

    @triton.jit
    def read_int4(
        values: tl.tensor, scales: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
        DEPTH: tl.constexpr, STRIDES: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr,
    ) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
        BYTES: tl.constexpr = (DEPTH + 31) // 32 * 16
        factors = load_scales(scales, rows, start, live, DEPTH, STRIDES, STEP, 1, 32)
        if tl.float32 == DTYPE:
            words = values.to(tl.pointer_type(tl.uint32))
            codes = as_singles(load_values(words, rows, start // 8, live, BYTES // 4, (STRIDES[0] // 4, 1), STEP // 8))
            factors *= 2.0**22
        else:
            codes = as_halves(load_values(values, rows, start // 2, live, BYTES, STRIDES, STEP // 2), DTYPE)
        return codes, factors

    return read_int4


register_format(
    Format(
        "int4", BLOCK, torch.uint8, torch.float16, decode, cpu_decoder, gpu_decoder, weights_per_value=2, encode=encode
    )
)
