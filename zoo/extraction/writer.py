"""Filling a folder of features so that, whenever the process dies, it holds whole rows and each of them once.

Every file is written under another name, synced and renamed. A shard is written before the index that lists it, and
one that was never listed is overwritten by the next run.
"""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch
from torch import Tensor

from zoo.errors import StorageError
from zoo.extraction.digests import Origin
from zoo.extraction.manifest import Entry
from zoo.extraction.stored import FORMAT, INDEX, ROWS, VERSION, Index
from zoo.mapped import trim_heap
from zoo.tasks.layers import Layer

_LOCK, _PARTIAL = ".lock", ".partial"
_LONGEST_UNSAVED = 60  # Seconds of work that a crash can cost.


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write to {folder}: {error.strerror}; mend that and run again to resume") from error


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[Index | None]:
    """Keep other jobs out of the folder, and give its index if it has one."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        others = (path for path in folder.iterdir() if not path.name.startswith((".", "lost+found")))
        if not (folder / INDEX).exists() and any(others):
            raise StorageError(f"{folder} holds other files; give --out a new or empty folder")
        try:
            held = filelock.FileLock(folder / _LOCK).acquire(timeout=0)
        except filelock.Timeout as error:
            raise StorageError(f"another job is writing to {folder}; wait for it, or use another folder") from error
    with held:
        yield Index.read(folder) if (folder / INDEX).exists() else None


class Writer:
    def __init__(self, folder: Path, index: Index, ids: Sequence[str], shard_bytes: int) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self._index = dataclasses.replace(index, failed=(), complete=False)
        self._pending: list[tuple[dict[str, Any], Mapping[Layer, Tensor]]] = []
        self._bytes, self._saved_at = 0, time.monotonic()
        self.failed: list[Mapping[str, Any]] = []
        self.save()
        self._write(ROWS, json.dumps(list(dict.fromkeys(ids))).encode())

    def add(self, entry: Entry, origin: Origin, features: Mapping[Layer, Tensor]) -> None:
        vectors = {layer: torch.atleast_2d(tensor.cpu()) for layer, tensor in features.items()}
        row = {"id": entry.id, "vectors": len(next(iter(vectors.values()))), "origin": dataclasses.astuple(origin)}
        self._pending.append((row, vectors))
        self._bytes += sum(tensor.nbytes for tensor in vectors.values())
        if self._bytes >= self._shard_bytes or time.monotonic() - self._saved_at >= _LONGEST_UNSAVED:
            self.save()
            trim_heap()  # Or the holes that shards and pixels leave in the heap would add up.

    def fail(self, entry: Entry, reason: str) -> None:
        self.failed.append({"id": entry.id, "line": entry.line, "reason": reason})

    def save(self, *, complete: bool = False) -> None:
        """Safe to call again after it was interrupted."""
        shards = self._index.shards
        if self._pending:
            rows, vectors = zip(*self._pending, strict=True)
            tensors = {str(layer): torch.cat([own[layer] for own in vectors]) for layer in vectors[0]}
            shards += (f"shard-{len(shards):05}.safetensors",)
            self._write(shards[-1], safetensors.torch.save(tensors, {"format": "pt", "rows": json.dumps(rows)}))
        index = Index(self._index.settings, shards, tuple(sorted(self.failed, key=lambda row: row["line"])), complete)
        self._write(INDEX, json.dumps({"format": FORMAT, "version": VERSION, **vars(index)}, indent=1).encode())
        self._index, self._pending, self._bytes = index, [], 0
        self._saved_at = time.monotonic()

    def _write(self, name: str, data: bytes) -> None:
        partial = self._folder / _PARTIAL
        with _writing(self._folder):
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
