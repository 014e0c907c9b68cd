"""What a saved model needs of the checkpoint that it came from, taken at load, since the folder may not last."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from torch import Tensor

from zoo.checkpoint.hub import SMALL_FILES
from zoo.checkpoint.selection import bare
from zoo.checkpoint.tensors import INDEX, StoredTensor
from zoo.errors import CheckpointError

INPUT_FILES = [
    *(name for name in SMALL_FILES if name != INDEX),
    *("vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
]


@dataclass(frozen=True)
class Origin:
    name: str | None = None  # by which an adapter finds its base
    revision: str | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    untouched: Mapping[str, Tensor] = field(default_factory=dict)  # mapped, and never loaded

    @classmethod
    def read(
        cls, name: str | None, revision: str | None, folder: Path | None,
        tensors: Sequence[StoredTensor] = (), tower: bool = False,
    ) -> Self:  # fmt: skip
        """Of `tensors`, the drafting head is kept, and with `tower` the vision tower too."""
        try:
            files = {own: (folder / own).read_bytes() for own in INPUT_FILES if folder and (folder / own).is_file()}
        except OSError as error:
            raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from error
        kept = re.compile(r"(mtp|visual)\." if tower else r"mtp\.")
        named = {bare(tensor.name): tensor for tensor in tensors if kept.match(bare(tensor.name))}
        untouched = {own if own.startswith("mtp.") else f"model.{own}": tensor.map() for own, tensor in named.items()}
        return cls(name, revision, files, untouched)
