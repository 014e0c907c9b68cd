"""Memory-mapped files, with the system calls that read their pages ahead and release them."""

import ctypes
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

Span = tuple[int, int]  # a start address and an end address, which is exclusive

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
# One page fault can make resident every page that one page table covers, so pages are released in units of this size.
_PAGE_TABLE_BYTES = mmap.PAGESIZE**2 // 8
_READ_AHEAD = 1 << 17  # The system cuts a longer request short.


@functools.cache
def libc() -> Any:
    """Returns the C library. ctypes releases the GIL during its calls, so other threads can run meanwhile."""
    return ctypes.CDLL(None)


def trim_heap() -> None:
    """Returns freed heap memory to the system. The allocator would otherwise keep it resident."""
    if sys.platform == "linux" and (trim := getattr(libc(), "malloc_trim", None)):
        trim(0)


def span_of(tensor: Tensor) -> Span:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


class MappedFile:
    """A file that is mapped at its first use. The mapping is copy-on-write, so an edit never reaches the file."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    @functools.cached_property
    def memory(self) -> mmap.mmap:
        return self.map_anew()

    def version(self) -> tuple[int, int]:
        """Its size and the time of its last change. From now on it is held open."""
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def map_anew(self) -> mmap.mmap:
        if sys.platform == "win32":
            return mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY)
        return mmap.mmap(self._descriptor, 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)

    @functools.cached_property
    def span(self) -> Span:
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        return start, start + len(self.memory)

    def read(self, address: int, count: int) -> bytes:
        """Reads the bytes that are mapped at `address` from the file, so that their pages do not become resident."""
        return self.read_at(address - self.span[0], count)

    def read_at(self, offset: int, count: int) -> bytes:
        if sys.platform == "win32":
            return self.memory[offset : offset + count]
        return os.pread(self._descriptor, count, offset)

    def release(self, span: Span) -> None:
        """Take these pages, and any that came in with them, out of the process. Edits to them are lost."""
        file_start, file_end = self.span
        start = max(file_start, span[0] - span[0] % _PAGE_TABLE_BYTES)
        end = min(file_end, span[1] + -span[1] % _PAGE_TABLE_BYTES)
        if hasattr(mmap, "MADV_DONTNEED"):
            self.memory.madvise(mmap.MADV_DONTNEED, start - file_start, end - start)

    def read_ahead(self, span: Span) -> None:
        """Have the system start reading these pages into its own cache, unless they seem to be there."""
        if sys.platform != "linux" or all(map(_is_cached, (span[0], sum(span) // 2, span[1] - 1))):
            return
        for address in range(*span, _READ_AHEAD):
            length = min(_READ_AHEAD, span[1] - address)
            os.posix_fadvise(self._descriptor, address - self.span[0], length, os.POSIX_FADV_WILLNEED)

    def read_ahead_at(self, offsets: Iterable[int], count: int) -> None:
        """The same for `count` bytes at each of these places in the file."""
        if sys.platform == "linux":
            for offset in offsets:
                os.posix_fadvise(self._descriptor, offset, count, os.POSIX_FADV_WILLNEED)


def _is_cached(address: int) -> bool:
    state = ctypes.c_uint8()
    libc().mincore(ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_size_t(1), ctypes.byref(state))
    return bool(state.value & 1)


class MappedFiles:
    """The files of one checkpoint."""

    def __init__(self, files: Iterable[MappedFile] = ()) -> None:
        self._files = list(dict.fromkeys(files))

    def add(self, files: Iterable[MappedFile]) -> None:
        self._files = list(dict.fromkeys([*self._files, *files]))

    def holding(self, tensor: Tensor) -> MappedFile | None:
        address = tensor.data_ptr() if tensor.is_cpu and tensor.numel() else 0
        return next((file for file in self._files if file.span[0] <= address < file.span[1]), None)

    def release(self, tensor: Tensor) -> None:
        if file := self.holding(tensor):
            file.release(span_of(tensor))
