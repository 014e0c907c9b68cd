"""One weight of a network with the tensors that fill it, and reading it from them a few megabytes at a time."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.checkpoint.readable import EVERYTHING, Readable, part_of
from zoo.kernels.format import FORMATS
from zoo.kernels.quantized import Matrix, Quantized, columns_of, parts
from zoo.models.layers.weights import Declaration, WeightOwner

CHUNK = 1 << 22  # weights
_ROW_STEP = 128  # A chunk begins at a multiple of this, which is between two blocks in every format.


class Chunk(NamedTuple):
    """Some rows of a weight, or of one expert of a stack."""

    matrix: Matrix
    expert: int | None
    first_row: int


class Destination:
    """Where a weight that has to be assembled goes. This one is a device's memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def written(self, part: Tensor) -> None:
        """Called when a part of one of its tensors has been filled."""


@dataclass(frozen=True)
class Source:
    """A tensor that fills a whole weight, or some rows of one expert in a stack."""

    tensor: Readable
    depth: int  # of the stored tensor, without padding
    expert: int | None = None
    first_row: int = 0
    transposed: bool = False
    cut: Callable[[Matrix], Matrix] | None = None  # takes this rank's part

    def read(self, rows: slice = EVERYTHING) -> Matrix:
        matrix = self.tensor.read(rows)
        if isinstance(matrix, Quantized) and matrix.depth != self.depth:
            matrix = replace(matrix, depth=self.depth)
        matrix = matrix.mT if self.transposed else matrix
        return self.cut(matrix) if self.cut else matrix

    def chunks(self) -> Iterator[Chunk]:
        """The file's pages are released after each, so the whole tensor is never in memory."""
        read: Callable[[slice], Matrix] = self.read
        shape = self.tensor.shape
        if self.cut:
            read, shape = functools.partial(part_of, whole := self.read()), tuple(whole.shape)
        step = CHUNK // math.prod(shape[1:])
        step = max(1, step) if len(shape) == 3 else max(1, step // _ROW_STEP) * _ROW_STEP
        for start in range(0, shape[0], step):
            part = read(slice(start, min(start + step, shape[0])))
            if len(shape) == 3:
                yield from (Chunk(part[index], start + index, 0) for index in range(len(part)))
            else:
                yield Chunk(part, self.expert, self.first_row + start)
            self.tensor.release()


@dataclass(frozen=True)
class Assignment:
    name: str
    owner: WeightOwner
    attribute: str
    declaration: Declaration
    shape: tuple[int, ...]
    sources: list[Source]

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.sources[0].tensor.dtype

    @property
    def is_assembled(self) -> bool:
        """Whether it cannot simply be mapped."""
        first = self.sources[0]
        return first.expert is not None or (first.tensor.converts and self.declaration.role is not None)

    def gather(self, destination: Destination, dtype: torch.dtype) -> Matrix:
        """Returns the weight in its stored format. Quantised values are never cast to `dtype`.

        On a CPU, a whole tensor that needs no conversion and keeps its dtype stays memory-mapped.
        """
        if self.is_assembled:
            return self.assemble(destination, lambda chunk: _cast(chunk.matrix, dtype))
        source = self.sources[0]
        weight = _cast(source.read(), dtype).to(destination.device)
        if source.cut or source.tensor.quantization:  # Some of it may have been copied. The rest has not been touched.
            source.tensor.release()
        return weight

    def assemble(self, destination: Destination, convert: Callable[[Chunk], Matrix]) -> Matrix:
        """Returns the weight whose rows are the converted chunks."""
        result: Any = None
        for source in self.sources:
            for chunk in source.chunks():
                rows = convert(chunk)
                result = _empty_like(rows, self.shape, destination) if result is None else result
                matrix = result if chunk.expert is None else result[chunk.expert]
                place = matrix.narrow(-2, chunk.first_row, rows.shape[0])
                for target, part in zip(
                    (*parts(place), columns_of(place)), (*parts(rows), columns_of(rows)), strict=True
                ):
                    if target is not None and part is not None:
                        target.data.copy_(part)  # Through `data`, this does not count as an edit of the weight.
                        destination.written(target)
        return result


def _cast(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    return matrix.to(dtype) if isinstance(matrix, Tensor) else matrix


def _empty_like(rows: Matrix, shape: tuple[int, ...], destination: Destination) -> Matrix:
    if isinstance(rows, Tensor):
        return destination.empty(shape, rows.dtype)
    *stack, count, _ = shape
    scale_rows = math.ceil(count / FORMATS[rows.format].block[0])
    values = destination.empty((*stack, count, rows.values.shape[1]), rows.values.dtype)
    scales = destination.empty((*stack, scale_rows, rows.scales.shape[1]), rows.scales.dtype)
    columns = None if rows.columns is None else destination.empty((*stack, *rows.columns.shape), torch.int64)
    return replace(rows, values=values, scales=scales, columns=columns)
