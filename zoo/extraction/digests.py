"""Digests that tell whether stored features came from this model and these rows."""

import functools
import hashlib
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from zoo.checkpoint.input_files import SENTENCE_TRANSFORMERS_FILES, input_files_in, needed_among
from zoo.checkpoint.tensors import weight_files
from zoo.extraction.manifest import Entry, find
from zoo.extraction.prefetch import prefetch
from zoo.gguf_format.files import is_gguf
from zoo.hub.download import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from zoo.hub.locate import folder_of
from zoo.inputs.pipeline_files import Pipeline
from zoo.inputs.sources import explained

# Stored folders hold a digest of exactly these. With one more or fewer, none of them would resume.
_SETTINGS_FILES = (
    CONFIG, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json",
    "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json",
)  # fmt: skip


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_checkpoint(
    source: Path, config: Path | None = None, adapter: Path | None = None, gguf: Sequence[Path] = ()
) -> str:
    """Hashes every byte of the weights and settings, since a fine-tune may change only a few rows of one tensor.

    `gguf` has the files of a model in GGUF, which hold its settings too.
    """
    logging.getLogger("zoo").info("reading the checkpoint")
    files = {f"gguf/{index}": path for index, path in enumerate(gguf)}
    if not gguf:
        files = {path.name: path for path in (*map(folder_of(source).joinpath, _SETTINGS_FILES), *weight_files(source))}
    if config:
        files |= {f"config/{name}": config.parent / name for name in _SETTINGS_FILES} | {f"config/{CONFIG}": config}
    if adapter:
        files |= {name: adapter / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
    files = {name: path for name, path in files.items() if path.exists()}
    digests = prefetch(_file_digest, list(files.values()), lambda _: 0, size_limit=1, workers=os.cpu_count() or 1)
    return _digest(dict(zip(files, digests, strict=True)))


def of_input_files(source: Path, config: Path | None = None, adapter: Path | None = None) -> str:
    """Hashes all tokenizer, template and processor files, including those that `of_checkpoint` leaves out."""
    folders = {
        "model": None if is_gguf(source) else folder_of(source),
        "config": config and config.parent,
        "adapter": adapter,
    }
    files = {
        f"{role}/{name}": folder / name
        for role, folder in folders.items()
        if folder
        for name in needed_among(input_files_in(folder))
        if name not in ("generation_config.json", *SENTENCE_TRANSFORMERS_FILES)  # They change no hidden state.
    }
    return _digest({name: _file_digest(path) for name, path in files.items() if path.exists()})


def of_pipeline(pipeline: Pipeline | None) -> str | None:
    """Hashes what the sentence-transformers files say, which embeddings depend on."""
    return _digest(vars(pipeline)) if pipeline else None


@dataclass(frozen=True, slots=True)
class Origin:
    """A row as it was when its features were computed."""

    row: str
    files: Sequence[tuple[str, str]]  # for each file: its size and mtime, which spare hashing it again, and its digest

    @classmethod
    def of(cls, entry: Entry, folder: Path) -> Self:
        paths = _local_files(entry, folder)
        files = [(_size_and_mtime(path), _contents_digest(path)) if path else ("", "") for path in paths]
        return cls(_row_digest(entry), files)

    def change(self, entry: Entry, folder: Path) -> str | None:
        """Describes what has changed in the row, or returns None. Files that have been removed count as unchanged."""
        if entry.fault or _row_digest(entry) != self.row:
            return "its text, paths or options" + (f" ({entry.fault})" if entry.fault else "")
        for path, (stamp, contents) in zip(_local_files(entry, folder), self.files, strict=True):
            if path and _size_and_mtime(path) != stamp and _contents_digest(path) != contents:
                return f"the contents of {path.name}"
        return None


def _row_digest(entry: Entry) -> str:
    return _digest([entry.text, entry.images, entry.video, entry.options, *([entry.system] if entry.system else [])])


def _local_files(entry: Entry, folder: Path) -> list[Path | None]:
    """Returns the path of each of the row's sources, or None for a URL or a missing file."""
    paths = (find(source, folder) for source in entry.sources)
    return [path if isinstance(path, Path) and os.path.isfile(path) else None for path in paths]  # noqa: PTH113


def _size_and_mtime(path: Path) -> str:
    with explained(str(path)):
        status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"


def _contents_digest(path: Path) -> str:
    with explained(str(path)):
        status = path.stat()
        return _cached_contents_digest(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@functools.lru_cache(maxsize=4096)
def _cached_contents_digest(path: Path, version: tuple[int, ...]) -> str:
    """Hashes each `version` of a file once, since many rows may take their frames from one long video."""
    return _file_digest(path)[:16]
