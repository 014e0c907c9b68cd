"""Which of a checkpoint's weights are in memory, and how they get there and back.

A weight is handled in units: a slice of a matrix, or one expert. On a CPU a unit is used where it is mapped, and is
evicted by releasing its pages. For another device or a narrower dtype it is copied, and the copy is dropped.

A pass reads the weights in a cycle, for which evicting the least recently used would keep nothing. So the least often
used goes, and a newcomer has to be clearly ahead to take another's place: what fits stays, and so do the hot experts.
"""

import contextlib
import heapq
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.quantized import Matrix, parts
from zoo.memory.mapped import MappedFiles, span_of

_LEAD = 2  # Uses by which a newcomer must be ahead. Within one pass, equally hot units differ by one.
_MEMORY = 64  # Counts are halved when the units have had this many uses on average, so that old heat fades.


@dataclass(eq=False)
class Unit:
    stored: Sequence[Matrix]
    ready: Sequence[Matrix] | None = None  # while it is in memory
    uses: float = 0
    rank: float = 0


class Residency:
    def __init__(self, files: MappedFiles, device: torch.device, dtype: torch.dtype | None) -> None:
        """`dtype` is what plain weights must be cast to, if anything."""
        self._files, self._device, self._dtype = files, device, dtype
        self._units: dict[object, Unit] = {}
        self._kept: list[tuple[float, int, Unit]] = []  # a heap; a unit's rank may have risen since it was pushed
        self._arrivals, self._uses = itertools.count(), 0
        self._upload = _Upload(device) if device.type == "cuda" else None

    def unit(self, *stored: Matrix) -> Unit:
        key = parts(stored[0])[0].data_ptr(), stored[0].shape, len(stored)
        return self._units.get(key) or self._units.setdefault(key, Unit(stored))

    @contextlib.contextmanager
    def using(self, units: Sequence[Unit]) -> Iterator[list[Sequence[Matrix]]]:
        """The units' matrices, ready for a kernel. They are kept afterwards, until `evict` chooses them."""
        ready = []
        for unit in units:
            unit.uses += 1
            unit.rank = unit.uses
            if unit.ready is None:
                unit.ready, unit.rank = [self._bring(matrix) for matrix in unit.stored], unit.uses - _LEAD
                heapq.heappush(self._kept, (unit.rank, -next(self._arrivals), unit))
            ready.append(unit.ready)
        with self._upload.awaited() if self._upload else contextlib.nullcontext():
            yield ready
        self._uses += len(units)
        if self._uses > _MEMORY * len(self._units):
            self._fade()

    def settle(self, units: Sequence[Unit]) -> None:
        """Newcomers that were not evicted at once are newcomers no longer."""
        for unit in units:
            unit.rank = unit.uses

    def evict(self) -> bool:
        while self._kept:
            rank, arrival, unit = heapq.heappop(self._kept)
            if unit.rank > rank:
                heapq.heappush(self._kept, (unit.rank, arrival, unit))
                continue
            unit.ready = None
            if self._device.type == "cpu":
                for matrix in unit.stored:
                    self._files.release(parts(matrix)[0])
            return True
        return False

    def read_ahead(self, matrices: Sequence[Matrix]) -> None:
        for values, _ in map(parts, matrices):
            if file := self._files.holding(values):
                file.read_ahead(span_of(values))

    def _bring(self, matrix: Matrix) -> Matrix:
        values = parts(matrix)[0]
        dtype = self._dtype if isinstance(matrix, Tensor) and self._dtype else values.dtype
        moved = self._upload(values, dtype) if self._upload else values.to(self._device, dtype)
        if moved is not values and moved.is_cpu:
            self._files.release(values)
        if isinstance(matrix, Tensor):
            return moved
        return replace(matrix, values=moved, scales=matrix.scales.to(self._device))

    def _fade(self) -> None:
        self._uses //= 2
        for unit in self._units.values():
            unit.uses, unit.rank = unit.uses / 2, unit.rank / 2
        self._kept = [(rank / 2, arrival, unit) for rank, arrival, unit in self._kept]


class _Upload:
    """Copies on a stream of their own, so that the next weights arrive while the GPU works with the last."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._running = device, torch.cuda.Stream(device), deque[Any]()

    def __call__(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        while len(self._running) > 1:  # The host could run far ahead, and every copy would wait in memory.
            self._running.popleft().synchronize()
        with torch.cuda.stream(self._stream):
            copy = values.to(self._device, dtype, non_blocking=True)
        copy.record_stream(torch.cuda.current_stream(self._device))
        return copy

    @contextlib.contextmanager
    def awaited(self) -> Iterator[None]:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_stream(self._stream)
        yield
        self._running.append(stream.record_event())
        if len(self._running) > 2:
            self._running.popleft()
