"""Loading a tile of a weight in any format, inside a matrix product."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.quantized import BLOCK, FORMATS, GROUP

_BLOCK, _GROUP = tl.constexpr(BLOCK), tl.constexpr(GROUP)


@triton.jit
def load_tile(
    weight: tl.tensor, scales: tl.tensor, n: tl.tensor, start: tl.tensor, live: tl.tensor,
    DEPTH: tl.constexpr, STRIDES: tl.constexpr, FORMAT: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """STEP columns from `start` of rows `n`, and 0 past the edges. STRIDES are the values', then the scales'."""
    row, inside, k = n[:, None], live[:, None], start + tl.arange(0, STEP)[None, :]
    if FORMAT == "int4":
        byte = start // 2 + tl.arange(0, STEP // 2)[None, :]
        pairs = tl.load(weight + row * STRIDES[0] + byte, inside & (byte < (DEPTH + 1) // 2), 0).to(tl.int32)
        tile = tl.interleave(pairs << 28 >> 28, pairs << 24 >> 28).to(tl.float32)
    else:
        tile = tl.load(weight + row * STRIDES[0] + k * STRIDES[1], inside & (k < DEPTH), 0)
    if FORMAT == "fp8":  # Loaded as bytes, since older cards have no such type. These bits are the value / 256 in fp16.
        bits = tile.to(tl.int32)
        tile = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    if FORMAT is not None:
        ACROSS: tl.constexpr = _BLOCK if FORMAT == "fp8" else _GROUP
        RUN: tl.constexpr = STEP if STEP < ACROSS else ACROSS
        first = start + RUN * tl.arange(0, STEP // RUN)[None, :]
        place = (row // _BLOCK if FORMAT == "fp8" else row) * STRIDES[2] + first // ACROSS * STRIDES[3]
        factors = tl.load(scales + place, inside & (first < DEPTH), 0.0).to(tl.float32)
        tile = tl.reshape(
            tl.reshape(tile.to(tl.float32), (n.shape[0], STEP // RUN, RUN)) * factors[:, :, None], tile.shape
        )
    return tile


def pointers(values: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn else values, scales


def layout(values: Tensor, scales: Tensor | None) -> dict[str, Any]:
    """The constants of `load_tile`. An axis of one can have any stride, so a dense part's are worked out."""
    present = (part for part in (values, scales) if part is not None)
    strides = [(part.shape[-1], 1) if part.is_contiguous() else part.stride()[-2:] for part in present]
    return {"FORMAT": FORMATS.get(values.dtype), "STRIDES": sum(strides, ())}
