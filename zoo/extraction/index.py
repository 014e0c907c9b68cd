"""The index of a folder of features: the job's settings, and its finished shards."""

import contextlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from zoo.errors import StorageError
from zoo.extraction.shards import PATTERN, DamagedShardError, Shard

FORMAT, VERSION = "zoo-features", 1
INDEX, ROWS = "index.json", "rows.json"


@dataclass(frozen=True)
class Index:
    """The contents of index.json. A shard is part of the results only once it is listed here."""

    settings: Mapping[str, Any]
    shards: tuple[str, ...] = ()
    failed: tuple[Mapping[str, Any], ...] = ()
    complete: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Returns the folder's index, or None. A lost or damaged one is rebuilt from the shards."""
        path = folder / INDEX
        try:
            return cls._decode(path)
        except FileNotFoundError:
            return cls._from_shards(folder)
        except OSError as error:
            raise StorageError(f"cannot read {path} ({error.strerror})") from error
        except (ValueError, LookupError, TypeError) as error:
            if index := cls._from_shards(folder):
                return index
            raise StorageError(f"cannot read {path} ({error}); restore it, or extract into a new folder") from error

    @classmethod
    def _decode(cls, path: Path) -> Self:
        values = json.loads(path.read_bytes())
        if not isinstance(values, dict) or values.get("format") != FORMAT:
            raise StorageError(f"{path} was not written by `zoo features`; use another folder")
        if values["version"] != VERSION:
            raise StorageError(
                f"{path.parent} is in format {values['version']}, and this zoo reads {VERSION}; upgrade zoo"
            )
        return cls(values["settings"], tuple(values["shards"]), tuple(values["failed"]), values["complete"])

    @classmethod
    def _from_shards(cls, folder: Path) -> Self | None:
        paths = sorted(folder.glob(PATTERN))
        for path in paths:
            with contextlib.suppress(DamagedShardError):
                if settings := Shard.open(path)[0].settings:
                    logging.getLogger("zoo").warning(f"{folder / INDEX} is missing or damaged; going by the shards")
                    return cls(settings, tuple(path.name for path in paths))
        return None

    @property
    def is_of_first_release(self) -> bool:
        """Whether the first release wrote this index. It kept no digest of the tokenizer and processor files."""
        return bool(self.shards) and "input_files" not in self.settings

    def open_shard(self, path: Path) -> tuple[Shard, list[dict[str, Any]]]:
        shard, rows = Shard.open(path, self.settings["layers"])
        if shard.settings not in (None, self.settings):
            raise DamagedShardError(f"{path} is from a job with other settings; run `zoo features` again to redo it")
        return shard, rows

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, "version": VERSION, **vars(self)}, indent=1).encode()


def glance_at(folder: Path) -> Index | None:
    """The folder's index, if it has a sound one. A faulty index is reported later, once the folder is claimed."""
    try:
        return Index._decode(folder / INDEX)
    except (OSError, ValueError, LookupError, TypeError, StorageError):
        return None
