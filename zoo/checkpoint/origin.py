"""What saving needs from the checkpoint that a model came from. It is kept at load, as the folder may not last."""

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
    """A `StoredTensor` that is already mapped, so that it can still be read after its file has been removed."""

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
    name: str | None = None  # the base model that a saved adapter names; None if that name would load other weights
    revision: str | None = None
    folder: Path | None = None
    whole: bool = True  # whether saving would write every tensor that the folder has
    files: Mapping[str, bytes] = field(default_factory=dict)
    untouched: Mapping[str, KeptTensor] = field(default_factory=dict)  # not loaded, but saved with the model
    # What a loaded adapter brought besides its trained tensors, and what a saved adapter therefore needs too.
    adapter_files: Mapping[str, bytes] = field(default_factory=dict)
    adapter_tables: Mapping[str, KeptTensor] = field(default_factory=dict)


def set_aside(
    stored: Sequence[StoredTensor], used: Iterable[StoredTensor], tower: bool
) -> tuple[dict[str, KeptTensor], bool]:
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
    kept_tensors = {
        name if name.startswith("mtp.") else f"model.{name}": KeptTensor.of(tensor)
        for name, tensor in unused.items()
        if keep_pattern.match(name)
    }
    return kept_tensors, all(keep_pattern.match(name) or name == HEAD for name in unused)
