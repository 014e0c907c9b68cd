"""The table by which one launch finds, for each group of rows, its own matrix wherever that lies in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.layout import Matrices
from zoo.kernels.quantized import Matrix, Quantized, format_of, parts

# A row of the table: the addresses of an expert's values and scales, then of its up projection's, and its rows of x.
ENTRY, START, COUNT = 6, 4, 5


def _form(matrix: Matrix) -> list[object]:
    layouts = [(part.shape, part.stride(), part.dtype, part.is_cpu) for part in parts(matrix) if part is not None]
    return [format_of(matrix), *layouts]


def _addresses(matrices: Matrices, used: NDArray[np.int64], like: Matrix) -> Any:
    """[used, 2]: where these experts' values and scales begin. Each must lie in memory as `like` does."""
    stack = matrices if isinstance(matrices, (Tensor, Quantized)) else None
    looked_at, form = [matrices[expert] for expert in (used.tolist() if stack is None else [0])], _form(like)
    if not parts(like)[0].is_cpu or any(_form(matrix) != form for matrix in looked_at):
        raise KernelError("the cpu kernels need all experts on the CPU, with one shape, dtype and layout")
    starts = [[0 if part is None else part.data_ptr() for part in parts(matrix)] for matrix in looked_at]
    if stack is None:
        return starts
    return starts + np.outer(used, [0 if part is None else part.stride(0) * part.itemsize for part in parts(stack)])


def address_table(weights: Sequence[Matrices], used: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    table = np.zeros((len(used), ENTRY), np.int64)
    for index, matrices in enumerate(weights):
        table[:, 2 * index : 2 * index + 2] = _addresses(matrices, used, weights[0][int(used[0])])
    table[:, START], table[:, COUNT] = counts.cumsum() - counts, counts
    return table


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
