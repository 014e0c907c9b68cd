"""Reading a folder of features. The format is described in docs/features.md."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from zoo.errors import StorageError, suggestion
from zoo.tasks.features import RAGGED
from zoo.tasks.layers import Layer

FORMAT, VERSION = "zoo-features", 1
INDEX, ROWS = "index.json", "rows.json"


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StorageError(f"cannot read {path} ({reason}); restore it, or extract into a new folder") from error


@dataclass(frozen=True)
class Index:
    """A shard counts once it is listed here."""

    settings: Mapping[str, Any]
    shards: tuple[str, ...] = ()
    failed: tuple[Mapping[str, Any], ...] = ()
    complete: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (path := folder / INDEX).exists():
            raise StorageError(f"{folder} has no {INDEX}; name the folder that `zoo features` was given as --out")
        with _reading(path):
            values = json.loads(path.read_bytes())
            if not isinstance(values, dict) or values.get("format") != FORMAT:
                raise StorageError(f"{path} was not written by `zoo features`; use another folder")
            if values["version"] != VERSION:
                raise StorageError(
                    f"{folder} is in format {values['version']}, and this zoo reads {VERSION}; upgrade zoo"
                )
            return cls(values["settings"], tuple(values["shards"]), tuple(values["failed"]), values["complete"])

    def rows(self, folder: Path) -> Iterator[tuple[Path, int, dict[str, Any]]]:
        """Each stored row, with its shard and the place of its first vector there."""
        for name in self.shards:
            with _reading(path := folder / name), safe_open(path, "pt") as shard:
                rows, start = json.loads(shard.metadata()["rows"]), 0
            for row in rows:
                yield path, start, row
                start += row["vectors"]


class StoredFeatures(Mapping[str, dict[Layer, Tensor]]):
    """`stored[id][layer]`, in the manifest's order. Tensors are read when they are asked for.

    settings: what the job ran with. failed: the "id", "line" and "reason" of each row that has no features.
    complete: whether the last run reached the end of the manifest.
    """

    def __init__(self, folder: Path) -> None:
        index = Index.read(folder)
        self.settings, self.failed, self.complete = dict(index.settings), list(index.failed), index.complete
        places = {row["id"]: (path, slice(start, start + row["vectors"])) for path, start, row in index.rows(folder)}
        with _reading(folder / ROWS):
            order = json.loads((folder / ROWS).read_bytes()) if places else []
            self._places = {name: places[name] for name in [*order, *places] if name in places}

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> dict[Layer, Tensor]:
        return {layer: self._read(name, layer) for layer in self.settings["layers"]}

    def layer(self, layer: Layer) -> Any:
        """One layer of every row, as `model.features` gives it: [rows, H], or a list for the ragged pools."""
        if layer not in (layers := self.settings["layers"]):
            raise StorageError(
                f"layer {layer!r} was not stored{suggestion(layer, map(repr, layers))}; there are {layers}"
            )
        rows = [self._read(name, layer) for name in self]
        return rows if self.settings["pool"] in RAGGED else torch.stack(rows) if rows else torch.empty(0, 0)

    def _read(self, name: str, layer: Layer) -> Tensor:
        path, place = self._places[name]
        with _reading(path), safe_open(path, "pt") as shard:
            vectors = shard.get_tensor(str(layer))[place].clone()  # Or each row would keep a mapping of its shard.
        return vectors if self.settings["pool"] in RAGGED else vectors[0]


def read_features(folder: str | os.PathLike[str]) -> StoredFeatures:
    """What `zoo features` wrote to `folder`: a mapping from each row's id to its tensors, by layer."""
    stored = StoredFeatures(Path(folder).expanduser().absolute())
    if not stored.complete or stored.failed:
        lack = f"{len(stored.failed):,} rows failed: see .failed" if stored.complete else "its job has not finished"
        logging.getLogger("zoo").warning(f"{folder} holds {len(stored):,} rows, and {lack}")
    return stored
