"""int4: two signed 4-bit codes in a byte, the first in the low bits, and a scale for each 32 weights of a row."""

from typing import Any

import torch
from torch import Tensor

from zoo.kernels.format import CpuDecoder, Format, apply_scales, register_format
from zoo.kernels.packing import Beside, Bits, Integers, Packing

BLOCK = (1, 32)
PACKING = Packing(32, 16, Integers(Bits(0, 4), signed=True), group=32, beside=Beside.SCALE)


def decode(values: Tensor, scales: Tensor) -> Tensor:
    signed = values.view(torch.int8)
    codes = torch.stack([signed << 4, signed], dim=-1).flatten(-2) >> 4
    return apply_scales(codes, scales, BLOCK)


def encode(values: Tensor, scales: Tensor, weight: Tensor) -> None:
    from zoo.kernels.cpu.quantize import round_to_integers

    round_to_integers(values, scales, weight, bits=4)


def cpu_decoder() -> CpuDecoder:
    from zoo.kernels.cpu.int4 import integer_product
    from zoo.kernels.cpu.simd import Floats, Pointer, load_nibbles, splat

    def read_int4(values: Pointer, scales: Pointer, column: int, left: int) -> Floats:
        return load_nibbles(values, column) * splat(scales, column >> 5)

    return CpuDecoder(read_int4, integer_product(None))


def gpu_decoder() -> Any:
    global tl, load_scales, read_nibbles  # Triton's interpreter finds only global names.
    import triton
    import triton.language as tl

    from zoo.kernels.gpu.matrix import load_scales
    from zoo.kernels.gpu.nibbles import read_nibbles

    @triton.jit
    def read_int4(
        values: tl.tensor, scales: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
        DEPTH: tl.constexpr, STRIDES: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr,
    ) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
        BYTES: tl.constexpr = (DEPTH + 31) // 32 * 16
        factors = load_scales(scales, rows, start, live, DEPTH, STRIDES, STEP, 1, 32)
        return read_nibbles(values, factors, None, rows, start, live, BYTES, STRIDES[0], STEP, DTYPE)

    return read_int4


register_format(
    Format(
        "int4",
        BLOCK,
        torch.uint8,
        torch.float16,
        decode,
        cpu_decoder,
        gpu_decoder,
        weights_per_value=2,
        encode=encode,
        integer_packing=PACKING,
    )
)
