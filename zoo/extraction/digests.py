"""What says whether stored features came from this model and these rows."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from zoo.checkpoint.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, SMALL_FILES
from zoo.checkpoint.locate import folder_of
from zoo.checkpoint.tensors import INDEX, weight_files
from zoo.extraction.manifest import Entry, find
from zoo.extraction.prefetch import prefetch
from zoo.inputs.sources import explained


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_checkpoint(source: Path, config: Path | None = None, adapter: Path | None = None) -> str:
    """Of every byte that decides features: a fine-tune may differ from its base in a few rows of one tensor."""
    logging.getLogger("zoo").info("reading the checkpoint")
    settings = {CONFIG, *SMALL_FILES} - {INDEX, "generation_config.json"}
    files = {path.name: path for path in (*map(folder_of(source).joinpath, settings), *weight_files(source))}
    if config:
        files |= {f"config/{name}": config.parent / name for name in settings} | {f"config/{CONFIG}": config}
    if adapter:
        files |= {name: adapter / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
    files = {name: path for name, path in files.items() if path.exists()}
    digests = prefetch(_of_file, list(files.values()), lambda _: 0, room=1, workers=os.cpu_count() or 1)
    return _digest(dict(zip(files, digests, strict=True)))


@dataclass(frozen=True, slots=True)
class Origin:
    """A row as it was when its features were computed."""

    row: str
    files: Sequence[tuple[str, str]]  # the size and time of each, which spare reading it again, and its contents

    @classmethod
    def of(cls, entry: Entry, folder: Path) -> Self:
        files = [(_stamp(path), _contents(path)) if path else ("", "") for path in _files(entry, folder)]
        return cls(_of_row(entry), files)

    def change(self, entry: Entry, folder: Path) -> str | None:
        """What differs now. Files that have since been removed are taken on trust."""
        if entry.fault or _of_row(entry) != self.row:
            return "its text, paths or options"
        for path, (stamp, contents) in zip(_files(entry, folder), self.files, strict=True):
            if path and _stamp(path) != stamp and _contents(path) != contents:
                return f"the contents of {path.name}"
        return None


def _of_row(entry: Entry) -> str:
    return _digest([entry.text, entry.images, entry.video, entry.options])


def _files(entry: Entry, folder: Path) -> list[Path | None]:
    """None for a URL, and for what is not there."""
    found = (find(source, folder) for source in entry.sources)
    return [path if isinstance(path, Path) and os.path.isfile(path) else None for path in found]  # noqa: PTH113


def _stamp(path: Path) -> str:
    with explained(str(path)):
        status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"


def _contents(path: Path) -> str:
    with explained(str(path)):
        return _of_file(path)[:16]
