"""Numbered rows of memory that sequences share by counting their users."""

import contextlib
import errno
import math
import mmap
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.memory.mapped import trim_heap

_SMALL_GROWTH = 1.125


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an allocator refused. PyTorch's for the CPU has no exception of its own."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        return isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)
    return isinstance(error, MemoryError) and not isinstance(error, ZooError)


class Store:
    """Row n is index n of every one of `tensors`. They double when they run out, up to `max_size` rows.

    A `frugal` store grows by an eighth, and takes from the system exactly what it has room for.
    """

    def __init__(self, rows: Sequence[tuple[tuple[int, ...], torch.dtype]], device: torch.device, frugal: bool) -> None:
        """`rows` has the shape and the dtype of a row of each tensor."""
        self._frugal = frugal
        self._growth = _SMALL_GROWTH if frugal else 2
        with torch.inference_mode(False):
            self.tensors = [torch.empty(0, *shape, device=device, dtype=dtype) for shape, dtype in rows]
        self.row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in rows)
        self.max_size = math.inf
        self.first_size = 0  # the rows that its first growth aims for
        self.moves = 0  # Counts the times that any of the tensors may have changed its address.
        self._users: list[int] = []
        self._free: list[int] = []

    @property
    def size(self) -> int:
        """The rows that it has memory for."""
        return len(self._users)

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
        """Give back the memory of all rows after the last one in use."""
        size = next((row + 1 for row in reversed(range(self.size)) if self._users[row]), 0)
        if size < self.size:
            self._users, self._free = self._users[:size], [row for row in self._free if row < size]
            self._cut(size)

    def is_shared(self, row: int) -> bool:
        return self._users[row] > 1

    def take(self, count: int, *, insist: bool = False) -> list[int]:
        """Allocate rows, which may hold anything. The caller has checked that they are within `max_size`.

        If memory runs out, the store is as it was. With `insist`, smaller growths are tried before that is raised.
        """
        if count > len(self._free):
            needed = self.in_use + count
            growths = (self._growth, _SMALL_GROWTH, 1) if insist else (self._growth,)
            wanted = [growth * self.size for growth in growths] + [self.first_size] * (not self.size)
            self._grow_to_any({max(needed, int(min(self.max_size, size))) for size in wanted})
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

    def _grow_to_any(self, sizes: Iterable[int]) -> None:
        """Grow to the largest of these sizes that there is memory for."""
        *larger, smallest = sorted(sizes, reverse=True)
        for size in larger:
            try:
                return self._grow(size)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        return self._grow(smallest)

    def _grow(self, size: int) -> None:
        self.moves += 1
        old = self.size
        try:
            for tensor in self.tensors:  # One at a time, so both sizes are never held in full.
                self._resize(tensor, size)
        except BaseException:
            self._cut(old)
            raise
        if old and any(tensor.is_cpu for tensor in self.tensors):
            trim_heap()  # Otherwise the old tensors would stay resident beside the larger ones.
        self._free, self._users = [*reversed(range(old, size)), *self._free], self._users + [0] * (size - old)

    def _cut(self, size: int) -> None:
        """Shrink to `size` rows, the last tensor first: after a failed growth, each then fits where it was before."""
        self.moves += 1
        for tensor in reversed(self.tensors):
            if len(tensor) > size:
                with torch.inference_mode(False):
                    tensor.data = tensor[:size]  # The shape is right even if there is no memory for the copy.
                with contextlib.suppress(RuntimeError, MemoryError, OSError):
                    self._resize(tensor, size)
        if any(tensor.is_cuda for tensor in self.tensors):
            torch.cuda.empty_cache()
        else:
            trim_heap()

    @torch.inference_mode(False)  # Or a store that grew under inference mode could not be written outside it.
    def _resize(self, tensor: Tensor, size: int) -> None:
        allocate = _from_system if self._frugal and tensor.is_cpu and size else Tensor.new_empty
        resized = allocate(tensor, (size, *tensor.shape[1:]))
        resized[: self.size] = tensor[: self.size]
        tensor.data = resized  # In place, so that a recorded step that names the tensor does not hold the old memory.


def _from_system(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A tensor that is resident at once, and goes back to the system when dropped. The allocator would keep it."""
    memory = mmap.mmap(-1, math.prod(shape) * like.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=like.dtype).view(shape).zero_()
