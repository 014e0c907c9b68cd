"""int8: a signed byte for each weight, and a scale for each 32 weights of a row."""

from typing import Any

import torch
from torch import Tensor

from zoo.kernels.format import CpuDecoder, Format, apply_scales, register_format
from zoo.kernels.packing import Beside, Bits, Integers, Packing

BLOCK = (1, 32)
PACKING = Packing(32, 32, Integers(Bits(0, 8, 32), signed=True), group=32, beside=Beside.SCALE)


def decode(values: Tensor, scales: Tensor) -> Tensor:
    return apply_scales(values, scales, BLOCK)


def encode(values: Tensor, scales: Tensor, weight: Tensor) -> None:
    from zoo.kernels.cpu.quantize import round_to_integers

    round_to_integers(values, scales, weight, bits=8)


def cpu_decoder() -> CpuDecoder:
    from zoo.kernels.cpu.matrix import multiply_scaled_rows, read_scaled

    return CpuDecoder(read_scaled, multiply_scaled_rows)


def gpu_decoder() -> Any:
    global tl, load_scales, load_values  # Triton's interpreter finds only global names.
    import triton
    import triton.language as tl

    from zoo.kernels.gpu.matrix import load_scales, load_values

    @triton.jit
    def read_int8(
        values: tl.tensor, scales: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
        DEPTH: tl.constexpr, STRIDES: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr,
    ) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
        bits = load_values(values, rows, start, live, DEPTH, STRIDES, STEP).to(tl.int32)
        # Converting an integer is slow. Under the right exponent, a code's bits are the float 2^23 + 128 + code.
        codes = (bits & 0xFF ^ 0x4B000080).to(tl.float32, bitcast=True) - (2**23 + 128)
        return codes, load_scales(scales, rows, start, live, DEPTH, STRIDES, STEP, 1, 32)

    return read_int8


register_format(
    Format(
        "int8",
        BLOCK,
        torch.int8,
        torch.float16,
        decode,
        cpu_decoder,
        gpu_decoder,
        encode=encode,
        integer_packing=PACKING,
    )
)
