"""A toy format, written as a file in zoo/kernels/formats/ would be.

Like int4 it has two codes in a uint8. A weight is code * |code| times the scale of its block of 2 x 16.
"""

import torch
import torch.nn.functional as F

from zoo.kernels.format import CpuDecoder, Format, apply_scales

BLOCK = (2, 16)


def decode(values, scales):
    signed = values.view(torch.int8)
    codes = (torch.stack([signed << 4, signed], dim=-1).flatten(-2) >> 4).float()
    return apply_scales(codes * codes.abs(), scales, BLOCK)


def encode(values, scales, weight):
    padded = F.pad(weight.float(), (0, -weight.shape[1] % 16, 0, -weight.shape[0] % 2))
    scales.copy_(F.max_pool2d(padded.abs()[None], BLOCK)[0].clamp(min=1e-3) / 49)
    ratios = (padded / apply_scales(torch.ones_like(padded), scales, BLOCK))[: len(weight)]
    codes = (ratios.sign() * ratios.abs().sqrt()).round().to(torch.int8).view(torch.uint8)
    values.copy_(codes[:, ::2] & 15 | codes[:, 1::2] << 4)


def cpu_decoder():
    from zoo.kernels.cpu.simd import if_less, load_nibbles, splat

    def read_squares(values, scales, column, left):
        codes = load_nibbles(values, column)
        return codes * if_less(codes, 0.0, 0.0 - codes, codes) * splat(scales, column >> 4)

    return CpuDecoder(read_squares)


def gpu_decoder():
    global tl, load_scales, load_values
    import triton
    import triton.language as tl

    from zoo.kernels.gpu.matrix import load_scales, load_values

    @triton.jit
    def read_squares(
        values, scales, rows, start, live,
        DEPTH: tl.constexpr, STRIDES: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr,
    ):  # fmt: skip
        pairs = load_values(values, rows, start // 2, live, (DEPTH + 1) // 2, STRIDES, STEP // 2).to(tl.int32)
        codes = tl.interleave(pairs << 28 >> 28, pairs << 24 >> 28)
        return (codes * tl.abs(codes)).to(tl.float32), load_scales(
            scales, rows, start, live, DEPTH, STRIDES, STEP, 2, 16
        )

    return read_squares


FORMAT = Format(
    "squares",
    BLOCK,
    torch.uint8,
    torch.float32,
    decode,
    cpu_decoder,
    gpu_decoder,
    weights_per_value=2,
    encode=encode,
    scales_suffix="_squares_scale",
)
