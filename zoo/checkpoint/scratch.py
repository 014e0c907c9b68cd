"""Temporary files for weights that are converted as they load, when there is no room for them in memory."""

import functools
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from zoo.checkpoint.assignment import Destination
from zoo.errors import StorageError
from zoo.memory.mapped import MappedFile, MappedFiles
from zoo.user_cache import cache_home

_FILE_BYTES, _ALIGNMENT = 1 << 30, 64


def cache_folder() -> Path:
    """Not the folder for temporary files, which is often in memory."""
    return Path(cache_home(), "zoo")


class _ScratchFile(MappedFile):
    """It has no name, so it goes when the process ends. Its pages can be released without losing what they hold."""

    def __init__(self, folder: Path, size: int) -> None:
        super().__init__(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.used = 0

    @functools.cached_property
    def memory(self) -> mmap.mmap:
        return mmap.mmap(self._descriptor, 0)

    def take(self, size: int) -> Tensor:
        if hasattr(os, "posix_fallocate"):  # Or a full disk would kill the process when a page is written.
            os.posix_fallocate(self._descriptor, self.used, size)
        raw = torch.frombuffer(self.memory, dtype=torch.uint8, count=size, offset=self.used)
        self.used += size + -size % _ALIGNMENT
        return raw


class Scratch(Destination):
    """`files` has its files, and loading adds those of the checkpoint."""

    def __init__(self, folder: Path) -> None:
        super().__init__(torch.device("cpu"))
        self.files = MappedFiles()
        self._folder = folder
        self._current: _ScratchFile | None = None

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not (size := math.prod(shape) * dtype.itemsize):
            return super().empty(shape, dtype)
        try:
            if self._current is None or self._current.used + size > len(self._current.memory):
                self._current = _ScratchFile(self._folder, max(size, _FILE_BYTES))
                self.files.add([self._current])
            return self._current.take(size).view(dtype).view(tuple(shape))
        except OSError as error:
            raise StorageError(
                f"cannot keep converted weights in a temporary file in {self._folder}: {error.strerror}"
            ) from error

    def written(self, part: Tensor) -> None:
        self.files.release(part)

    def keep(self, tensor: Tensor) -> Tensor:
        """The tensor if it lies in a file, and else a copy that does."""
        if self.files.holding(tensor):
            return tensor
        copy = self.empty(tensor.shape, tensor.dtype)
        copy.data.copy_(tensor)
        self.written(copy)
        return copy
