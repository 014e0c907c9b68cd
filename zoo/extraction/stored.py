"""Reading a folder of features. The format is described in docs/features.md."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.errors import StorageError, suggestion
from zoo.extraction.index import INDEX, ROWS, Index
from zoo.extraction.shards import DamagedShardError, Shard
from zoo.tasks.features import RAGGED
from zoo.tasks.layers import Layer

_logger = logging.getLogger("zoo")


class StoredFeatures(Mapping[str, dict[Layer, Tensor]]):
    """`stored[id][layer]`, in the manifest's order. Tensors are read when they are asked for.

    settings: what the job ran with. failed: the "id", "line" and "reason" of each row that has no features.
    complete: whether the last run reached the end of the manifest, and nothing has been lost since.
    """

    def __init__(self, folder: Path) -> None:
        if (index := Index.read(folder)) is None:
            raise StorageError(f"{folder} has no {INDEX}; name the folder that `zoo features` was given as --out")
        locations, damaged = _find_rows(folder, index)
        order = _read_order(folder) if index.shards else []
        self._locations = {name: locations[name] for name in [*(order or ()), *locations] if name in locations}
        failed = {row["id"] for row in index.failed}
        lost = [name for name in order or () if name not in locations and name not in failed] if index.complete else []
        reason = f"its shard is missing or damaged{f' ({damaged[0]})' if len(damaged) == 1 else ''}"
        self.settings = dict(index.settings)
        self.failed = [*index.failed, *({"id": name, "line": None, "reason": reason} for name in lost)]
        self.complete = index.complete and order is not None and not (damaged or lost)

    def __len__(self) -> int:
        return len(self._locations)

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __contains__(self, name: object) -> bool:
        return name in self._locations

    def __getitem__(self, name: str) -> dict[Layer, Tensor]:
        shard, row = self._locations[name]
        vectors = {layer: shard.read(layer, row) for layer in self.settings["layers"]}
        return vectors if self.settings["pool"] in RAGGED else {layer: vectors[layer][0] for layer in vectors}

    def layer(self, layer: Layer) -> Any:
        """One layer of every row, as `model.features` gives it: [rows, H], or a list for the ragged pools."""
        if layer not in (layers := self.settings["layers"]):
            raise StorageError(
                f"layer {layer!r} was not stored{suggestion(layer, map(repr, layers))}; there are {layers}"
            )
        by_shard: dict[Shard, dict[int, int]] = {}  # For each row of a shard, its position in the result.
        for position, (shard, row) in enumerate(self._locations.values()):
            by_shard.setdefault(shard, {})[row] = position
        if self.settings["pool"] in RAGGED:
            rows: dict[int, Tensor] = {}
            for shard, positions in by_shard.items():
                parts = shard.read(layer).split(shard.counts)
                rows |= {
                    position: parts[row].clone() for row, position in positions.items()
                }  # A view would hold the shard.
            return [rows[position] for position in range(len(self))]
        result = torch.empty(0, 0)
        for shard, positions in by_shard.items():
            vectors = shard.read(layer)
            if not len(result):
                result = vectors.new_empty(len(self), vectors.shape[1])
            selected = vectors if list(positions) == list(range(len(vectors))) else vectors[list(positions)]
            result.index_copy_(0, torch.tensor(list(positions.values()), device="cpu"), selected)
        return result


def _find_rows(folder: Path, index: Index) -> tuple[dict[str, tuple[Shard, int]], list[str]]:
    """Returns each id's shard and row number there, and the names of the damaged shards."""
    locations: dict[str, tuple[Shard, int]] = {}
    damaged = []
    for name in index.shards:
        try:
            shard, rows = index.open_shard(folder / name)
        except DamagedShardError as error:
            _logger.warning(error)
            damaged.append(name)
        else:
            locations |= {row["id"]: (shard, number) for number, row in enumerate(rows)}
    return locations, damaged


def _read_order(folder: Path) -> list[str] | None:
    try:
        return list(json.loads((folder / ROWS).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        _logger.warning(
            f"cannot read {folder / ROWS} ({getattr(error, 'strerror', None) or error}), so the rows are in the order "
            "of the shards; run `zoo features` again to restore the manifest's"
        )
        return None


def read_features(folder: str | os.PathLike[str]) -> StoredFeatures:
    """What `zoo features` wrote to `folder`: a mapping from each row's id to its tensors, by layer.

    Rows that failed, or whose shard is missing or damaged, are left out with a warning.
    """
    stored = StoredFeatures(Path(folder).expanduser().absolute())
    if not stored.complete or stored.failed:
        problems = [f"{len(stored.failed):,} rows failed: see .failed"] if stored.failed else []
        problems += [] if stored.complete else ["it is not complete: run its job again"]
        _logger.warning(f"{folder} holds {len(stored):,} rows, and {', and '.join(problems)}")
    return stored
