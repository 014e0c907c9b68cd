"""What a saved model needs of the checkpoint that it came from, taken at load, since the folder may not last."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from zoo.checkpoint.selection import HEAD, bare
from zoo.checkpoint.tensors import StoredTensor


@dataclass(frozen=True)
class KeptTensor:
    """Stands for a `StoredTensor`, whose file may be gone by the time that it is needed."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    raw: Tensor  # its mapped bytes

    @classmethod
    def of(cls, tensor: StoredTensor) -> Self:
        return cls(tensor.name, tensor.shape, tensor.dtype, tensor.map().flatten().view(torch.uint8))

    def map(self) -> Tensor:
        return self.raw.view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class Origin:
    name: str | None = None  # by which an adapter finds its base; None if that would find other weights
    revision: str | None = None
    folder: Path | None = None
    whole: bool = True  # whether a saved model would have all that the folder's weights have
    files: Mapping[str, bytes] = field(default_factory=dict)
    untouched: Mapping[str, KeptTensor] = field(default_factory=dict)  # never loaded
    # What a loaded adapter brought besides its trained tensors, and what a saved adapter therefore needs too.
    adapter_files: Mapping[str, bytes] = field(default_factory=dict)
    adapter_tables: Mapping[str, KeptTensor] = field(default_factory=dict)


def set_aside(
    every: Sequence[StoredTensor], used: Iterable[StoredTensor], tower: bool
) -> tuple[dict[str, KeptTensor], bool]:
    """The drafting head and, with `tower`, the vision tower; and whether nothing else goes unused."""
    kept, names = re.compile(r"(mtp|visual)\." if tower else r"mtp\."), {tensor.name for tensor in used}
    unused = {bare(own.name): own for own in every if own.name not in names and not own.name.endswith(".inv_freq")}
    aside = {
        name if name.startswith("mtp.") else f"model.{name}": KeptTensor.of(own)
        for name, own in unused.items()
        if kept.match(name)
    }
    return aside, all(kept.match(name) or name == HEAD for name in unused)
