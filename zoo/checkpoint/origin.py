"""What saving needs from the checkpoint that a model came from. It is kept at load, as the folder may not last."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from zoo.checkpoint.readable import Readable
from zoo.checkpoint.selection import HEAD, bare
from zoo.checkpoint.tensors import StoredTensor
from zoo.kernels.quantized import Matrix, Quantized, parts


@dataclass(frozen=True, eq=False)
class KeptTensor(Readable):
    """A tensor that is already mapped, so that it can still be read after its file has been removed."""

    name: str
    shape: tuple[int, ...]
    contents: Matrix  # Values in float8 are kept as bytes, since PyTorch cannot unpickle them.
    value_dtype: torch.dtype
    quantization: str | None = None
    reordered: bool = False

    @classmethod
    def of(cls, tensor: Readable) -> Self:
        contents = tensor.raw() if isinstance(tensor, StoredTensor) else tensor.map()
        dtype = parts(contents)[0].dtype
        raw = _viewed_as(contents, torch.uint8) if dtype.itemsize == 1 else contents
        return cls(tensor.name, tensor.shape, raw, dtype, tensor.quantization, tensor.reordered)

    @property
    def dtype(self) -> torch.dtype:
        return self.contents.scales.dtype if isinstance(self.contents, Quantized) else self.value_dtype

    def map(self) -> Matrix:
        return _viewed_as(self.contents, self.value_dtype)


class _Unconverted(Readable):
    """A tensor that takes time and memory to read, and may never be needed. Its files are open, so they may go too."""

    def __init__(self, tensor: Readable) -> None:
        self.name, self.shape, self._tensor = tensor.name, tensor.shape, tensor
        self.quantization, self.reordered = tensor.quantization, tensor.reordered
        self._mappings = [file.memory for file in tensor.files]

    @property
    def dtype(self) -> torch.dtype:
        return self._tensor.dtype

    def map(self) -> Matrix:
        return self._tensor.map()

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (KeptTensor.of(self._tensor),)


def _viewed_as(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    return matrix.view(dtype) if isinstance(matrix, Tensor) else replace(matrix, values=matrix.values.view(dtype))


@dataclass(frozen=True)
class Origin:
    name: str | None = None  # the base model that a saved adapter names; None if that name would load other weights
    revision: str | None = None
    folder: Path | None = None
    whole: bool = True  # whether saving would write every tensor that the folder has
    is_other_copy: bool = False  # whether its weights were quantised at load, or are not the folder's safetensors
    files: Mapping[str, bytes] = field(default_factory=dict)
    untouched: Mapping[str, Readable] = field(default_factory=dict)  # not loaded, but saved with the model
    # What a loaded adapter brought besides its trained tensors, and what a saved adapter therefore needs too.
    adapter_files: Mapping[str, bytes] = field(default_factory=dict)
    adapter_tables: Mapping[str, KeptTensor] = field(default_factory=dict)


def set_aside(stored: Sequence[Readable], used: Iterable[Readable], tower: bool) -> tuple[dict[str, Readable], bool]:
    """Returns the unused tensors that a save must copy, and whether the save would then lose nothing.

    Those tensors are the multi-token prediction head and, with `tower`, the vision tower.
    """
    keep_pattern = re.compile(r"(mtp|visual)\." if tower else r"mtp\.")
    used_names = {tensor.name for tensor in used}
    unused = {
        bare(tensor.name): tensor
        for tensor in stored
        if tensor.name not in used_names and not tensor.name.endswith(".inv_freq")
    }
    kept_tensors: dict[str, Readable] = {
        name if name.startswith("mtp.") else f"model.{name}": _Unconverted(tensor)
        if tensor.converts
        else KeptTensor.of(tensor)
        for name, tensor in unused.items()
        if keep_pattern.match(name)
    }
    return kept_tensors, all(keep_pattern.match(name) or name == HEAD for name in unused)
