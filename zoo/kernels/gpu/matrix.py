"""Loading a tile of a weight in any format, inside a matrix product."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.devices import dtype_name
from zoo.errors import KernelError
from zoo.kernels.format import Format
from zoo.kernels.gpu.launch import card, launch
from zoo.kernels.quantized import Matrix, format_of, parts


@triton.jit
def load_tile(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
    DEPTH: tl.constexpr, STRIDES: tl.constexpr, FORMAT: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """STEP columns from `start` of these rows of a weight, in DTYPE, and 0 past DEPTH and in rows that are not `live`.

    STRIDES are those of the values and of the scales, and then the format's `gpu_constants`. FORMAT is None for a plain
    weight, or a format's decoder. That takes the other parameters, and returns codes [rows, STEP], in fp32 or DTYPE,
    and their `load_scales`.
    """
    if FORMAT is None:
        tile = load_values(values, rows, start, live, DEPTH, STRIDES, STEP)
    else:
        codes, factors = FORMAT(values, scales, rows, start, live, DEPTH, STRIDES, STEP, DTYPE)
        tile = scale_runs(codes, factors.to(codes.dtype))
    return tile.to(DTYPE)


@triton.jit
def load_values(
    values: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
    DEPTH: tl.constexpr, STRIDES: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of elements as they are stored."""
    k = start + tl.arange(0, STEP)[None, :]
    places = values + rows[:, None] * STRIDES[0] + k * STRIDES[1]
    return tl.load(places, live[:, None] if DEPTH % STEP == 0 else live[:, None] & (k < DEPTH), 0.0)


@triton.jit
def load_scales(
    scales: tl.tensor, rows: tl.tensor, start: tl.tensor, live: tl.tensor,
    DEPTH: tl.constexpr, STRIDES: tl.constexpr, STEP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """fp32 [rows, runs]: the scale of each run of a tile's columns that lies in one block."""
    RUNS: tl.constexpr = (STEP + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    BLOCKS: tl.constexpr = (DEPTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    block = tl.multiple_of(start // BLOCK_COLUMNS, RUNS) + tl.arange(0, RUNS)[None, :]
    places = scales + rows[:, None] // BLOCK_ROWS * STRIDES[2] + block * STRIDES[3]
    return tl.load(places, live[:, None] if DEPTH % STEP == 0 else live[:, None] & (block < BLOCKS), 0.0).to(tl.float32)


@triton.jit
def scale_runs(tile: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Multiply each of the equal runs of a tile's columns by its factor, from [rows, runs]."""
    runs = tl.reshape(tile, (tile.shape[0], factors.shape[1], tile.shape[1] // factors.shape[1]))
    return tl.reshape(runs * factors[:, :, None], tile.shape)


@triton.jit
def _widen(
    out: tl.tensor, values: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr, STRIDES: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(1) * STEP
    tile = load_tile(values, scales, rows, start, rows < WIDTH, DEPTH, STRIDES, FORMAT, STEP, out.dtype.element_ty)
    k = start + tl.arange(0, STEP)[None, :]
    tl.store(out + rows[:, None] * DEPTH + k, tile, (rows < WIDTH)[:, None] & (k < DEPTH))


def widen(weight: Matrix, dtype: torch.dtype) -> Tensor:
    """A matrix in any format as a plain one, for the vendor's library."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    width, depth = weight.shape
    out = weight.values.new_empty(width, depth, dtype=dtype)
    grid = triton.cdiv(width, 16), triton.cdiv(depth, 256)
    launch(_widen, grid, out, *pointers(weight), WIDTH=width, DEPTH=depth, **layout(weight), ROWS=16, STEP=256)
    return out


def pointers(weight: Matrix) -> tuple[Tensor, Tensor | None]:
    """A weight as two arguments of a kernel: its values and its scales. On a card that lacks float8, that is bytes."""
    values, scales = parts(weight)
    if _is_read_in_words(format_of(weight)) and not _has_whole_words(values):
        raise KernelError(
            "the rows of packed weights, such as int4, must be contiguous and begin at multiples of 4 bytes"
        )
    lacks_dtype = values.dtype == torch.float8_e4m3fn and not card(values.device).float8
    return values.view(torch.int8) if lacks_dtype else values, scales


def _is_read_in_words(format: Format | None) -> bool:
    if format and format.packing:
        return format.packing.alignment == 4
    return format is not None and format.weights_per_value > 1


def _has_whole_words(values: Tensor) -> bool:
    return values.stride(-1) == 1 and not any(size % 4 for size in (values.storage_offset(), *values.stride()[:-1]))


def tuples_of_pointers(weights: Sequence[Matrix]) -> tuple[tuple[Tensor, ...], tuple[Any, ...] | None]:
    """The same for several weights of one format."""
    values, scales = zip(*map(pointers, weights), strict=True)
    return values, None if scales[0] is None else scales


def bits_per_weight(weight: Matrix) -> int:
    """Rounded up, and without the scales that lie beside the values."""
    format, bits = format_of(weight), 8 * parts(weight)[0].itemsize
    return math.ceil(bits * format.values_per_block / format.block[1]) if format else bits


def storage_name(weight: Matrix) -> str:
    return dtype_name(weight.dtype) if isinstance(weight, Tensor) else weight.format


def layout(weight: Matrix) -> dict[str, Any]:
    """The constants of `load_tile`. An axis of one can have any stride, so a contiguous part's are worked out."""
    present = (part for part in parts(weight) if part is not None)
    strides = [(part.shape[-1], 1) if part.is_contiguous() else part.stride()[-2:] for part in present]
    format = format_of(weight)
    return {"FORMAT": _decoder(format), "STRIDES": sum(strides, ()) + (format.gpu_constants if format else ())}


@functools.cache
def _decoder(format: Format | None) -> Any:
    return format and format.gpu_decoder()
