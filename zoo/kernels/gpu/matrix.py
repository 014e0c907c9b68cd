"""Loading a tile of a weight in any format, inside a matrix product."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.format import Format
from zoo.kernels.quantized import Matrix, format_of, parts


@triton.jit
def load_tile(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
    DEPTH: tl.constexpr, STRIDES: tl.constexpr, FORMAT: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """STEP columns from `start` of these rows of a weight, and 0 past DEPTH and in rows that are not `live`.

    STRIDES are those of the values and then of the scales. FORMAT is a format's decoder, which takes the other
    parameters, or None for a plain weight.
    """
    if FORMAT is None:
        tile = load_values(values, rows, start, live, DEPTH, STRIDES, STEP)
    else:
        tile = FORMAT(values, scales, rows, start, live, DEPTH, STRIDES, STEP)
    return tile


@triton.jit
def load_values(
    values: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
    DEPTH: tl.constexpr, STRIDES: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of elements as they are stored."""
    k = start + tl.arange(0, STEP)[None, :]
    return tl.load(values + rows[:, None] * STRIDES[0] + k * STRIDES[1], live[:, None] & (k < DEPTH), 0)


@triton.jit
def scale_tile(
    codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
    DEPTH: tl.constexpr, STRIDES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of codes times the scales of their blocks, in fp32. Each scale is loaded once for a run of columns."""
    STEP: tl.constexpr = codes.shape[1]
    RUN: tl.constexpr = STEP if STEP < BLOCK_COLUMNS else BLOCK_COLUMNS
    first = start + RUN * tl.arange(0, STEP // RUN)[None, :]
    places = rows[:, None] // BLOCK_ROWS * STRIDES[2] + first // BLOCK_COLUMNS * STRIDES[3]
    factors = tl.load(scales + places, live[:, None] & (first < DEPTH), 0.0).to(tl.float32)
    runs = tl.reshape(codes.to(tl.float32), (rows.shape[0], STEP // RUN, RUN))
    return tl.reshape(runs * factors[:, :, None], codes.shape)


def pointers(weight: Matrix) -> tuple[Tensor, Tensor | None]:
    """A weight as two arguments of a kernel: its values and its scales. float8, which older cards lack, is bytes."""
    values, scales = parts(weight)
    return values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn else values, scales


def weights_per_value(weight: Matrix) -> int:
    format = format_of(weight)
    return format.weights_per_value if format else 1


def layout(weight: Matrix) -> dict[str, Any]:
    """The constants of `load_tile`. An axis of one can have any stride, so a contiguous part's are worked out."""
    present = (part for part in parts(weight) if part is not None)
    strides = [(part.shape[-1], 1) if part.is_contiguous() else part.stride()[-2:] for part in present]
    return {"FORMAT": _decoder(format_of(weight)), "STRIDES": sum(strides, ())}


@functools.cache
def _decoder(format: Format | None) -> Any:
    return format and format.gpu_decoder()
