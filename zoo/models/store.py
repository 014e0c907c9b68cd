"""Numbered rows of memory that sequences share by counting their users."""

import math
from collections.abc import Iterable, Sequence

import torch


class Store:
    """Row n is index n of every one of `tensors`. They double when they run out, up to `most` rows."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], device: torch.device, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            self.tensors = [torch.empty(0, *shape, device=device, dtype=dtype) for shape in shapes]
        self.row_bytes = sum(map(math.prod, shapes)) * dtype.itemsize
        self.most = math.inf
        self._users: list[int] = []
        self._free: list[int] = []

    @property
    def in_use(self) -> int:
        return len(self._users) - len(self._free)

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
        old = len(self._users)
        size = int(min(self.most, max(needed, 2 * old)))
        for tensor in self.tensors:  # One at a time, so both sizes are never held in full.
            grown = tensor.new_empty(size, *tensor.shape[1:])
            grown[:old] = tensor[:old]
            tensor.data = grown  # In place, so that a recorded step that names the tensor does not hold the old memory.
        self._users += [0] * (size - old)
        self._free[:0] = reversed(range(old, size))
