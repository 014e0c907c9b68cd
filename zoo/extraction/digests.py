"""What says whether stored features came from this model and these rows."""

import hashlib
import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from zoo.checkpoint.hub import SMALL_FILES
from zoo.checkpoint.tensors import INDEX, shard_names
from zoo.extraction.manifest import Entry, find
from zoo.inputs.sources import explained


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_checkpoint(folder: Path) -> str:
    """Of every byte that decides features: a fine-tune may differ from its base in a few rows of one tensor."""
    logging.getLogger("zoo").info("reading the checkpoint")
    settings = {"config.json", *SMALL_FILES} - {INDEX, "generation_config.json"}
    names = [name for name in (*settings, *shard_names(folder)) if (folder / name).exists()]
    with ThreadPoolExecutor() as threads:
        return _digest(dict(zip(names, threads.map(_of_file, map(folder.joinpath, names)), strict=True)))


@dataclass(frozen=True, slots=True)
class Origin:
    """A row as it was when its features were computed."""

    row: str
    stamps: str  # the sizes and times of its files, which spare reading them again
    contents: str

    @classmethod
    def of(cls, entry: Entry, folder: Path) -> Self:
        files = [path for path in _files(entry, folder) if path.is_file()]
        with explained("a file of the row"):
            return cls(_of_row(entry), _stamps(files), _contents(files))

    def change(self, entry: Entry, folder: Path) -> str | None:
        """What differs now. Files that have since been removed are taken on trust."""
        if entry.fault or _of_row(entry) != self.row:
            return "its text, paths or options"
        files = _files(entry, folder)
        with explained(f"a file of line {entry.line}"):
            if all(map(Path.is_file, files)) and _stamps(files) != self.stamps and _contents(files) != self.contents:
                return "the contents of its files"
        return None


def _of_row(entry: Entry) -> str:
    return _digest([entry.text, entry.images, entry.video, entry.options])


def _files(entry: Entry, folder: Path) -> list[Path]:
    return [path for source in entry.sources if isinstance(path := find(source, folder), Path)]


def _stamps(files: Sequence[Path]) -> str:
    return _digest([(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)])


def _contents(files: Sequence[Path]) -> str:
    return _digest([_of_file(path) for path in files])
