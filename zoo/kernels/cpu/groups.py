"""The tables by which one launch finds, for each group of rows, its own matrix wherever that lies in memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.layout import Matrices
from zoo.kernels.quantized import Matrix, Quantized, format_of, parts

# A row of the table of groups: the index of a matrix, and the rows of x that it meets.
ENTRY, MATRIX, START, COUNT = 3, 0, 1, 2
MOST_ROWS = 132  # of a group in a forward product
# A row of the table of addresses: those of a matrix's values and scales, and then of its up projection's.
ADDRESSES = 4


class Groups(NamedTuple):
    table: Tensor  # int64 [G, ENTRY]; a group may be empty
    most_rows: int  # that a group is expected to have

    @classmethod
    def of(cls, counts: Sequence[int], limit: int = MOST_ROWS) -> Self:
        """Matrix i meets the next `counts[i]` rows, which make several equal groups if they are more than `limit`."""
        entries, start = [], 0
        for matrix, count in enumerate(counts):
            end, step = start + count, math.ceil(count / math.ceil(count / limit)) if count else 1
            entries += [(matrix, row, min(step, end - row)) for row in range(start, end, step)]
            start = end
        return cls(torch.from_numpy(np.array(entries, np.int64).reshape(-1, ENTRY)), min(limit, max(counts)))


def _form(matrix: Matrix) -> list[object]:
    layouts = [(part.shape, part.stride(), part.dtype, part.is_cpu) for part in parts(matrix) if part is not None]
    return [format_of(matrix), *layouts]


def _addresses(matrices: Matrices, like: Matrix) -> Any:
    """[E, 2]: where the experts' values and scales begin. Each must lie in memory as `like` does."""
    stack = matrices if isinstance(matrices, (Tensor, Quantized)) else None
    looked_at, form = [matrices[expert] for expert in range(len(matrices) if stack is None else 1)], _form(like)
    if not parts(like)[0].is_cpu or any(_form(matrix) != form for matrix in looked_at):
        raise KernelError("the cpu kernels need all experts on the CPU, with one shape, dtype and layout")
    starts = [[0 if part is None else part.data_ptr() for part in parts(matrix)] for matrix in looked_at]
    if stack is None:
        return starts
    strides = [0 if part is None else part.stride(0) * part.itemsize for part in parts(stack)]
    return starts + np.outer(np.arange(len(stack)), strides)


def address_table(weights: Sequence[Matrices]) -> Tensor:
    """int64 [E, ADDRESSES], for one projection of the experts, or for gate and up."""
    table = np.zeros((len(weights[0]), ADDRESSES), np.int64)
    for index, matrices in enumerate(weights):
        table[:, 2 * index : 2 * index + 2] = _addresses(matrices, weights[0][0])
    return torch.from_numpy(table)


def column_pitches(matrix: Matrix) -> tuple[int, int]:
    """Between the columns of a transposed matrix's values, and of its scales. Zeros for one that is contiguous."""
    values, scales = parts(matrix)
    if values.is_contiguous() and (scales is None or scales.is_contiguous()):
        return 0, 0
    format = format_of(matrix)
    scales_are_adjacent = scales is None or 1 in (scales.stride(0), len(scales))
    if values.stride(0) == 1 and scales_are_adjacent and (format is None or format.transposable):
        return values.stride(1), 0 if scales is None else scales.stride(1)
    raise KernelError("the cpu kernels need each expert's matrix contiguous, or transposed with adjacent outputs")
