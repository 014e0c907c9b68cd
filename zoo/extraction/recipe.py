"""What decides the features in a folder, and so which rows a second run can keep."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from zoo.errors import StorageError
from zoo.extraction.digests import Origin
from zoo.extraction.index import Index
from zoo.extraction.manifest import Entry
from zoo.extraction.shards import DamagedShardError
from zoo.tasks.features import Pool
from zoo.tasks.layers import Layer

# In a folder, "int4" means what it meant in the first release.
STORED_NAMES = {"int4_plain": "int4", "int4": "int4, mixed"}
_LATER_SETTINGS = ("quantize_vision", "quantize_activations", "embedding")  # A folder has only those in use.
_NEW_FOLDER = "or give --out a new folder"
_DIGESTS = {"checkpoint": "another checkpoint", "input_files": "other tokenizer, template or processor files"}
_logger = logging.getLogger("zoo")


@dataclass(frozen=True)
class Recipe:
    """All that decides the features of a row, besides the row."""

    checkpoint: str
    input_files: str
    dtype: str
    layers: Sequence[Layer]
    pool: Pool | Literal["embedding"]
    system: str | None
    thinking: bool | None
    raw: bool
    add_generation_prompt: bool
    quantize: str | None
    num_layers: int | None
    key_prefix: str | None
    options: Mapping[str, Any]  # for rows that have none of their own
    quantize_vision: str | None = None
    quantize_activations: bool | str | None = None  # True or "auto" if some weight meets rounded inputs
    embedding: Mapping[str, Any] | None = None  # the keywords of `embed`, and a digest of the model's pipeline

    def as_settings(self) -> dict[str, Any]:
        values = json.loads(json.dumps(dataclasses.asdict(self)))
        values["quantize"] = STORED_NAMES.get(self.quantize or "", self.quantize)
        values = {name: value for name, value in values.items() if value is not None or name not in _LATER_SETTINGS}
        return values.pop("options") | values


def remaining(
    entries: Sequence[Entry], source: Path, recipe: Recipe, index: Index, out: Path
) -> tuple[list[Entry], Index]:
    """Returns the entries that have no features yet, and the index without its damaged shards.

    Raises if the settings or a stored row have changed, so that its features would now be different.
    """
    settings = {"input_files": recipe.input_files, **index.settings}  # The first release did not record this one.
    for name, value in (dict.fromkeys(_LATER_SETTINGS) | recipe.as_settings()).items():
        if (stored := settings.get(name)) != value:
            difference = _DIGESTS.get(name) or f"{name}={stored!r}, and this run has {value!r}"
            raise StorageError(f"{out} was made with {difference}; use the same settings, {_NEW_FOLDER}")
    origins, intact_shards = _stored_origins(index, out)
    pending = []
    for entry in entries:
        if (origin := origins.pop(entry.id, None)) is None:
            pending.append(entry)
        elif change := origin.change(entry, source):
            raise StorageError(
                f"line {entry.line} (id {entry.id!r}) has changed in {change} since it went to {out}; "
                f"undo that, {_NEW_FOLDER}"
            )
    if origins:
        missing = next(iter(origins))
        raise StorageError(
            f"{out} holds the id {missing!r}, which the manifest no longer has; put it back, {_NEW_FOLDER}"
        )
    return pending, dataclasses.replace(index, shards=tuple(intact_shards))


def _stored_origins(index: Index, out: Path) -> tuple[dict[str | None, Origin], list[str]]:
    """Returns the origin of each row in an undamaged shard, and the names of those shards."""
    origins: dict[str | None, Origin] = {}
    intact_shards = []
    if index.shards:
        _logger.info("checking the stored rows")
    for name in index.shards:
        try:
            shard, rows = index.open_shard(out / name)
            shard.verify()
        except DamagedShardError:
            _logger.warning(f"{out / name} is missing or damaged; its rows are computed again")
        else:
            origins |= {row["id"]: Origin(*row["origin"]) for row in rows}
            intact_shards.append(name)
    return origins, intact_shards
