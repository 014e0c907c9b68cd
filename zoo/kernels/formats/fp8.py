"""fp8, as Qwen publishes it: a float8 (e4m3) for each weight, and a scale for each block of 128 x 128.

fp8_rows has a scale for each 128 weights of one row. It holds checkpoints with a scale for each row or each matrix.
"""

from functools import partial
from typing import Any

import torch

from zoo.fields import Fields
from zoo.kernels.format import CpuDecoder, Format, apply_scales, register_format

BLOCK, ROW_BLOCK = (128, 128), (1, 128)


def objection(settings: Fields) -> str | None:
    if settings.integers("weight_block_size") != BLOCK or settings.text("fmt", "e4m3") != "e4m3":
        return "is in FP8, but not e4m3 with a weight_block_size of [128, 128]"
    return None


def cpu_decoder() -> CpuDecoder:
    from zoo.kernels.cpu.matrix import multiply_scaled_rows, read_scaled

    return CpuDecoder(read_scaled, multiply_scaled_rows)


def gpu_decoder() -> Any:
    global tl, load_scales, load_values  # Triton's interpreter finds only global names.
    import triton
    import triton.language as tl

    from zoo.kernels.gpu.matrix import load_scales, load_values

    @triton.jit
    def read_fp8(
        values: tl.tensor, scales: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
        DEPTH: tl.constexpr, STRIDES: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr,
    ) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
        codes = load_values(values, rows, start, live, DEPTH, STRIDES, STEP)
        # A card without float8 gets bytes. Moved up, their bits are the value / 256 in fp16.
        if codes.dtype == tl.int8:
            halves = (codes.to(tl.int16) << 7 & -0x4080).to(tl.float16, bitcast=True)
            weights = halves.to(tl.float32) * 256
        else:
            weights = codes.to(tl.float32)
        return weights, load_scales(scales, rows, start, live, DEPTH, STRIDES, STEP, STRIDES[4], 128)

    return read_fp8


def _format(name: str, block: tuple[int, int], **options: Any) -> Format:
    decoders = partial(apply_scales, block=block), cpu_decoder, gpu_decoder
    return Format(name, block, torch.float8_e4m3fn, torch.float32, *decoders, gpu_constants=block[:1], **options)


register_format(_format("fp8", BLOCK, transposable=True, scales_suffix="_scale_inv", objection=objection))
register_format(_format("fp8_rows", ROW_BLOCK))
