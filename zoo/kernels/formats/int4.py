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
    global tl, load_values, scale_tile  # Triton's interpreter finds only global names.
    import triton
    import triton.language as tl

    from zoo.kernels.gpu.matrix import load_values, scale_tile

    @triton.jit
    def read_int4(
        values: tl.tensor, scales: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
        DEPTH: tl.constexpr, STRIDES: tl.constexpr, STEP: tl.constexpr,
    ) -> tl.tensor:  # fmt: skip
        pairs = load_values(values, rows, start // 2, live, (DEPTH + 1) // 2, STRIDES, STEP // 2).to(tl.int32)
        codes = tl.interleave(pairs << 28 >> 28, pairs << 24 >> 28)
        return scale_tile(codes, scales, rows, start, live, DEPTH, STRIDES, 1, 32)

    return read_int4


register_format(
    Format(
        "int4", BLOCK, torch.uint8, torch.float16, decode, cpu_decoder, gpu_decoder, weights_per_value=2, encode=encode
    )
)
