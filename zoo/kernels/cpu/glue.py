"""Kernels for the small work between a step's ops, so that a tape replays it without Python.

Each gives the same bits as the PyTorch code that it stands in for.
"""

import math
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.cpu.launch import kernel, real
from zoo.kernels.cpu.matrix import pointers, read, row_of
from zoo.kernels.cpu.simd import LANES, Pointer, at, store
from zoo.kernels.cpu.tile import copy
from zoo.kernels.quantized import Matrix, as_stored, contiguous

_BLOCK = 16384  # elements that one program copies
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@kernel
def _convert(program: int, source: Pointer, target: Pointer, count: int) -> None:
    first = program * _BLOCK
    copy(at(source, first), at(target, first), min(_BLOCK, count - first))


def convert(source: Any, target: Tensor) -> bool:
    """Copy a tensor into one of any float dtype, if both are plain runs of floats. Returns whether they were."""
    is_plain = all(
        isinstance(x, Tensor) and x.dtype in _FLOATS and x.is_cpu and x.is_contiguous() for x in (source, target)
    )
    if not is_plain or source.shape != target.shape:
        return False
    _convert[math.ceil(source.numel() / _BLOCK)](source, target, source.numel())
    return True


@kernel
def _gather(row: int, x: Pointer, columns: Pointer, out: Pointer, depth: int, stride: int, width: int) -> None:
    for i in range(width):
        out[row * width + i] = x[row * depth + columns[row * stride + i]]


def gather_columns(x: Tensor, dim: int, columns: Tensor, out: Tensor) -> bool:
    """`torch.gather` into `out`, if it reorders the columns of a contiguous matrix. Returns whether it does."""
    is_plain = x.dim() == 2 and x.dtype in _FLOATS and x.is_contiguous() and out.is_contiguous()
    if not (is_plain and dim == 1 and columns.dtype == torch.int64 and columns.stride(1) == 1):
        return False
    _gather[len(out)](x, columns, out, x.shape[1], columns.stride(0), out.shape[1])
    return True


@kernel
def _embed(token: int, ids: Pointer, values: Pointer, scales: Pointer, out: Pointer, count: int, width: int) -> None:
    is_known = 0 <= ids[token] < count
    row = row_of(values, scales, ids[token] if is_known else 0, width)
    for i in range(0, width, LANES):
        store(out, token * width + i, read(row, i, width - i) * (1.0 if is_known else math.nan), width - i)


def embed(ids: Tensor, table: Matrix, dtype: torch.dtype) -> Tensor:
    """The rows of a table at int64 ids [T]. An id that is out of range gives NaN."""
    out = ids.new_empty(len(ids), table.shape[1], dtype=dtype)
    _embed[len(ids)](ids.contiguous(), *pointers(contiguous(as_stored(table))), out, *table.shape)
    return out


@kernel
def _angles(
    token: int, positions: Pointer, speeds: Pointer, axes: Pointer, cos: Pointer, sin: Pointer,
    axis_stride: int, token_stride: int, pairs: int, factor: int,
) -> None:  # fmt: skip
    for pair in range(pairs):
        index = token * pairs + pair
        cos[index] = positions[axes[pair] * axis_stride + token * token_stride]  # Storing rounds to fp32.
        turn = float(cos[index] * speeds[pair]) + 0.0
        cos[index], sin[index] = math.cos(turn), math.sin(turn)
        cos[index], sin[index] = cos[index] * real(factor), sin[index] * real(factor)


def angles(positions: Tensor, speeds: Tensor, axes: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    """As `Rope.angles` gives them."""
    cos, sin = (speeds.new_empty(positions.shape[1], len(speeds)) for _ in range(2))
    _angles[len(cos)](positions, speeds, axes, cos, sin, *positions.stride(), len(speeds), float(factor))
    return cos, sin
