"""A checkpoint's tensor as loading sees it, whatever it is made of in the files."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from zoo.kernels.quantized import Matrix, Quantized
from zoo.memory.mapped import MappedFile

EVERYTHING = slice(None)


class Readable:
    """`shape` is that of the weight that it stands for. If it is quantised, `dtype` is that of its scales."""

    name: str
    shape: tuple[int, ...]
    quantization: str | None = None  # the name of its format
    reordered: bool = False  # whether its `columns` are set
    converts: bool = False  # whether reading it makes a copy, so that a large one is best read in parts

    @property
    def dtype(self) -> torch.dtype:
        raise NotImplementedError

    @property
    def files(self) -> Sequence[MappedFile]:
        return ()

    def map(self) -> Matrix:
        raise NotImplementedError

    def read(self, rows: slice) -> Matrix:
        """A range of its first axis."""
        return part_of(self.map(), rows)

    def release(self) -> None:
        """Take the pages that it was read from out of memory."""

    def equals(self, other: "Readable") -> bool:
        """Whether both are stored as the same bytes."""
        return False


def part_of(whole: Matrix, rows: slice) -> Matrix:
    """A range of the first axis of a matrix or a stack."""
    if rows == EVERYTHING:
        return whole
    if isinstance(whole, Quantized) and len(whole.shape) == 2:
        start, stop, _ = rows.indices(len(whole))
        return whole.narrow(-2, start, stop - start)
    return whole[rows]  # type: ignore[index]


@dataclass(frozen=True, eq=False)
class DerivedTensor(Readable):
    """A weight that `reader` makes from stored tensors. That is given a range of the weight's first axis."""

    name: str
    shape: tuple[int, ...]
    result_dtype: torch.dtype
    sources: Sequence[Readable]
    reader: Callable[[slice], Matrix]
    _: KW_ONLY
    quantization: str | None = None
    reordered: bool = False
    converts: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.result_dtype

    @property
    def files(self) -> Sequence[MappedFile]:
        return [file for source in self.sources for file in source.files]

    def map(self) -> Matrix:
        return self.reader(EVERYTHING)

    def read(self, rows: slice) -> Matrix:
        return self.reader(rows)

    def release(self) -> None:
        for source in self.sources:
            source.release()

    def equals(self, other: Readable) -> bool:
        if not isinstance(other, DerivedTensor) or len(self.sources) != len(other.sources):
            return False
        return all(ours.equals(theirs) for ours, theirs in zip(self.sources, other.sources, strict=True))
