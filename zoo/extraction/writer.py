"""Filling a folder of features so that, whenever the process dies, it holds whole rows and each of them once.

Every file is written under another name, synced and renamed. A shard is written before the index that lists it, and
one that was never listed is removed by the next run.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from zoo.errors import StorageError
from zoo.extraction.digests import Origin
from zoo.extraction.index import INDEX, ROWS, Index
from zoo.extraction.manifest import Entry
from zoo.extraction.shards import PATTERN, encode, shard_name
from zoo.memory.mapped import trim_heap
from zoo.tasks.layers import Layer

_LOCK, _PARTIAL = ".lock", ".partial"
_MAX_UNSAVED_SECONDS = 60  # Seconds of work that a crash can cost.
_DISK_BLOCK = 4096  # No write costs less than this many bytes.


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write to {path}: {error.strerror}; mend that and run again to resume") from error


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[Index | None]:
    """Locks the folder against other jobs, and yields its index if it has one."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        contents = (path for path in folder.iterdir() if not path.name.startswith((".", "lost+found")))
        if not (folder / INDEX).exists() and any(contents) and Index.read(folder) is None:
            raise StorageError(f"{folder} holds other files; give --out a new or empty folder")
        try:
            lock = filelock.FileLock(folder / _LOCK).acquire(timeout=0)
        except filelock.Timeout as error:
            raise StorageError(f"another job is writing to {folder}; wait for it, or use another folder") from error
    with lock:
        yield Index.read(folder)


class Writer:
    def __init__(self, folder: Path, index: Index, ids: Sequence[str], shard_bytes: int) -> None:
        """Shards that `index` does not list are removed."""
        self._folder, self._shard_bytes = folder, shard_bytes
        self._settings = index.settings
        self._shards = dict.fromkeys(index.shards)
        self._free_number = 0  # No shard's number below this is free.
        self._pending: list[tuple[dict[str, Any], Mapping[Layer, Tensor]]] = []
        self._pending_bytes = 0
        self._unlisted_bytes = 0  # of the shards that were written after the index
        self.failed: list[Mapping[str, Any]] = []
        self.save()
        self._write(ROWS, json.dumps(list(dict.fromkeys(ids))).encode())
        with writing(folder):
            for path in folder.glob(PATTERN):
                if path.name not in self._shards:
                    path.unlink()

    def add(self, entry: Entry, origin: Origin, features: Mapping[Layer, Tensor]) -> None:
        vectors = {layer: torch.atleast_2d(tensor.cpu()) for layer, tensor in features.items()}
        row = {"id": entry.id, "vectors": len(next(iter(vectors.values()))), "origin": dataclasses.astuple(origin)}
        self._pending.append((row, vectors))
        self._pending_bytes += sum(tensor.nbytes for tensor in vectors.values())
        overdue = time.monotonic() - self._saved_at >= _MAX_UNSAVED_SECONDS
        if overdue or self._pending_bytes >= self._shard_bytes:
            self._write_shard()
            # The index grows with the job. Once it outweighs a shard, writing it after each would take quadratic time.
            if overdue or self._index_bytes <= max(self._unlisted_bytes, _DISK_BLOCK):
                self.save()
            trim_heap()  # Give back the holes that shards and pixels leave in the heap, which would add up.

    def fail(self, entry: Entry, reason: str) -> None:
        self.failed.append({"id": entry.id, "line": entry.line, "reason": reason})

    def save(self, *, complete: bool = False) -> None:
        """Writes the pending rows and the index. It is safe to call again after it was interrupted."""
        self._write_shard()
        failed = tuple(sorted(self.failed, key=lambda row: row["line"]))
        self._write(INDEX, index := Index(self._settings, tuple(self._shards), failed, complete).encode())
        self._index_bytes, self._unlisted_bytes = len(index), 0
        self._saved_at = time.monotonic()

    def _write_shard(self) -> None:
        if not self._pending:
            return
        self._free_number = next(n for n in itertools.count(self._free_number) if shard_name(n) not in self._shards)
        rows, vectors = zip(*self._pending, strict=True)
        self._write(name := shard_name(self._free_number), shard := encode(rows, vectors, self._settings))
        # One statement with no call in it, so that an interrupt cannot leave the rows both listed and pending.
        self._shards[name], self._pending, self._pending_bytes = None, [], 0
        self._unlisted_bytes += len(shard)

    def _write(self, name: str, data: bytes) -> None:
        partial = self._folder / _PARTIAL
        with writing(self._folder):
            try:
                with partial.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(self._folder / name)
            finally:
                partial.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Orders the renames across a power cut, where a folder can be synced.
            descriptor = os.open(self._folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
