"""Numbered rows of memory that sequences share by counting their users."""

import math
import mmap
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from zoo.mapped import trim_heap


class Store:
    """Row n is index n of every one of `tensors`. They double when they run out, up to `most` rows.

    A `frugal` store grows by an eighth, and takes from the system exactly what it has room for.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], device: torch.device, dtype: torch.dtype, frugal: bool
    ) -> None:
        self._frugal, self._growth = frugal, 1.125 if frugal else 2
        with torch.inference_mode(False):
            self.tensors = [torch.empty(0, *shape, device=device, dtype=dtype) for shape in shapes]
        self.row_bytes = sum(map(math.prod, shapes)) * dtype.itemsize
        self.most = math.inf
        self.moves = 0  # Counts the times that any of the tensors may have changed its address.
        self._users: list[int] = []
        self._free: list[int] = []

    @property
    def in_use(self) -> int:
        return len(self._users) - len(self._free)

    def bytes_to_add(self, rows: int) -> int:
        """The most memory that it could take, beyond what it has, to come to hold this many more rows."""
        if (needed := self.in_use + rows) <= len(self._users) or not self.tensors:
            return 0
        widest = max(tensor.shape[1:].numel() * tensor.itemsize for tensor in self.tensors)
        return (int(self._growth * needed) - len(self._users)) * self.row_bytes + needed * widest

    def shrink(self) -> None:
        """Give all memory back, if none is in use."""
        if self._frugal and self._users and not self.in_use:
            self._users, self._free = [], []
            self._grow(0)

    def is_shared(self, row: int) -> bool:
        return self._users[row] > 1

    def take(self, count: int) -> list[int]:
        """Rows that may hold anything. The caller has checked that they are within `most`."""
        if count > len(self._free):
            self._grow(self.in_use + count)
        rows = [self._free.pop() for _ in range(count)]
        self.share(rows)
        return rows

    def share(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._users[row] += 1

    def leave(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._users[row] -= 1
            if not self._users[row]:
                self._free.append(row)

    @torch.inference_mode(False)  # Or a store that grew under inference mode could not be written outside it.
    def _grow(self, needed: int) -> None:
        self.moves += 1
        old = len(self._users)
        size = int(min(self.most, max(needed, self._growth * old)))
        for tensor in self.tensors:  # One at a time, so both sizes are never held in full.
            grown = (_from_system if self._frugal and tensor.is_cpu and size else Tensor.new_empty)(
                tensor, (size, *tensor.shape[1:])
            )
            grown[:old] = tensor[:old]
            tensor.data = grown  # In place, so that a recorded step that names the tensor does not hold the old memory.
        if old and any(tensor.is_cpu for tensor in self.tensors):
            trim_heap()  # Or what was freed would stay resident beside the larger tensors.
        self._free, self._users = [*reversed(range(old, size)), *self._free], self._users + [0] * (size - old)


def _from_system(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Resident at once, and returned at once when it is dropped. The allocator would keep it for later."""
    memory = mmap.mmap(-1, math.prod(shape) * like.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=like.dtype).view(shape).zero_()
