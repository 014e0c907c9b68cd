"""A GGUF tensor as a weight: mapped as it is if the kernels read its type, and else converted to int8."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import gguf
import numpy as np
import torch
from torch import Tensor

from zoo.checkpoint.readable import EVERYTHING, DerivedTensor
from zoo.checkpoint.tensors import FLOATS, StoredTensor
from zoo.errors import CheckpointError, UnsupportedError
from zoo.gguf_format.header import Entry
from zoo.kernels.format import FORMATS
from zoo.kernels.formats.gguf import PACKINGS
from zoo.kernels.quantized import Matrix, Quantized, quantize
from zoo.sizes import format_size


@dataclass(frozen=True)
class View:
    """Some rows of a stored tensor, or of each matrix of a stack, in the order that the model has them."""

    entry: Entry
    rows: slice | Tensor
    columns: Tensor | None = None  # the true place of each stored column
    expert: int | None = None
    factor: Entry | None = None  # a number that multiplies each matrix

    @classmethod
    def of(cls, entry: Entry, factor: Entry | None = None) -> Self:
        if not _is_mapped(entry):
            try:
                kind = gguf.GGMLQuantizationType[entry.type_name]
                gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
            except NotImplementedError as error:
                raise UnsupportedError(
                    f"{entry.name} in {entry.file.path} is of the type {entry.type_name}, which the gguf package "
                    "cannot decode; use another variant of the model"
                ) from error
        if factor and (
            _is_mapped(entry) or factor.type_name != "F32" or math.prod(factor.shape) != math.prod(entry.shape[:-2])
        ):
            raise UnsupportedError(
                f"{factor.name} in {entry.file.path} is a factor that zoo cannot apply to {entry.type_name}"
            )
        return cls(entry, EVERYTHING, factor=factor)

    @property
    def _row_axis(self) -> int:
        """A vector's elements count as its rows."""
        return int(len(self.entry.shape) == 3 and self.expert is None)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.entry.shape[self.expert is not None :])
        axis = self._row_axis
        shape[axis] = len(self.rows) if isinstance(self.rows, Tensor) else len(range(shape[axis])[self.rows])
        return tuple(shape)

    def require(self, *shape: int | None) -> None:
        """None stands for any size, and the axes after the given ones are free."""
        actual = self.shape
        if len(actual) < len(shape) or any(
            size not in (None, found) for size, found in zip(shape, actual, strict=False)
        ):
            raise CheckpointError(
                f"{self.entry.name} in {self.entry.file.path} has the shape {list(self.entry.shape)}, "
                "which does not fit the sizes in the file's metadata"
            )

    def split(self, lengths: Sequence[int]) -> list[Self]:
        """The parts that a converter has joined along the rows. It must not have been cut before."""
        self.require(*[None] * self._row_axis, sum(lengths))
        ends = np.cumsum(lengths).tolist()
        return [replace(self, rows=slice(end - length, end)) for length, end in zip(lengths, ends, strict=True)]

    def reorder(self, order: Tensor) -> Self:
        """With its row `order[i]` in place i. Check its shape before making an order of that size."""
        if torch.equal(order, torch.arange(len(order))):
            return self
        return replace(self, rows=order + (self.rows.start or 0) if isinstance(self.rows, slice) else self.rows[order])

    def weight(self, name: str) -> DerivedTensor:
        is_plain, is_mapped = self.entry.type_name in FLOATS, _is_mapped(self.entry)
        format = None if is_plain else self.entry.type_name.lower() if is_mapped else "int8"

        def read(part: slice) -> Matrix:
            if not is_mapped:
                return replace(quantize(self._decoded(part), "int8"), columns=self._columns())
            raw = self._raw(part)
            if is_plain:
                return raw if self.columns is None else raw[:, self.columns.argsort()]
            no_scales = torch.empty(*raw.shape[:-1], 0, dtype=torch.float16)
            return Quantized(raw, no_scales, self.shape[-1], format, self._columns())

        reorders_columns = self.columns is not None
        return DerivedTensor(
            name, self.shape, _stored(self.entry).dtype if is_plain else torch.float16, [_stored(self.entry)], read,
            quantization=format, reordered=reorders_columns and not is_plain,
            converts=not is_mapped or isinstance(self.rows, Tensor) or (reorders_columns and is_plain),
        )  # fmt: skip

    def small(self, name: str, change: Callable[[Tensor], Tensor] = Tensor.contiguous) -> DerivedTensor:
        """A tensor that is decoded and changed at once. It keeps its dtype if it is plain."""
        values = self._raw(EVERYTHING) if self.entry.type_name in FLOATS else self._decoded(EVERYTHING)
        result, source = change(values.clone()), _stored(self.entry)
        source.release()
        return DerivedTensor(name, tuple(result.shape), result.dtype, [source], result.__getitem__)

    def _columns(self) -> Tensor | None:
        return None if self.columns is None else self.columns[None]

    def _raw(self, part: slice) -> Tensor:
        """A range of the first axis: floats, or the bytes of the blocks."""
        raw = _stored(self.entry).raw()
        if raw.data_ptr() % 2 and self.entry.type_name != "MXFP4":  # Only if the file asks for no alignment.
            raw = raw.clone()
        raw = raw if self.expert is None else raw[self.expert]
        if self._row_axis:
            return raw[part, self.rows]
        return raw[self.rows[part]] if isinstance(self.rows, Tensor) else raw[self.rows][part]

    def _decoded(self, part: slice) -> Tensor:
        kind = gguf.GGMLQuantizationType[self.entry.type_name]
        values = torch.from_numpy(gguf.dequantize(self._raw(part).contiguous().numpy(), kind))
        if self.factor is None:
            return values
        factors = _stored(self.factor).copy().flatten()
        return values * (factors[part, None, None] if self._row_axis else factors[self.expert or 0])


def _is_mapped(entry: Entry) -> bool:
    return entry.type_name in FLOATS or entry.type_name.lower() in PACKINGS


def _stored(entry: Entry) -> StoredTensor:
    if entry.type_name in FLOATS:
        return StoredTensor(entry.name, entry.file, entry.type_name, entry.shape, entry.start, entry.size)
    shape = (*entry.shape[:-1], entry.size // math.prod(entry.shape[:-1]))
    return StoredTensor(entry.name, entry.file, "U8", shape, entry.start, entry.size)


def warn_of_conversion(entries: Iterable[Entry], where: object) -> None:
    if converted := [entry for entry in entries if not _is_mapped(entry) and len(entry.shape) > 1]:
        types = ", ".join(sorted({entry.type_name for entry in converted}))
        before = sum(entry.size for entry in converted)
        after = sum(FORMATS["int8"].nbytes(entry.shape) for entry in converted)
        warnings.warn(
            f"zoo's kernels do not read {types}, so {len(converted)} tensors of {where} are converted to int8 at each "
            f"load, and take {format_size(after)} in place of {format_size(before)}; a variant such as Q4_K_M "
            "runs as it is",
            stacklevel=1,
        )
