"""Which of a checkpoint's weights are in memory, and how they are loaded and evicted.

A weight is handled in units: a slice of a matrix, or one expert. On a CPU a unit is used where it is mapped, and is
evicted by releasing its pages. For another device or a narrower dtype it is copied, and evicted by dropping the copy.

Every pass reads the weights in the same order, so evicting the least recently used unit would never give a hit. The
least frequently used unit is evicted instead, and a newly loaded unit displaces another only if it has clearly more
uses. So the weights that fit stay in memory, and so do the experts that are chosen most often.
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

from zoo.kernels.quantized import Matrix, parts, tensors_of
from zoo.memory.mapped import MappedFiles, span_of

# This is subtracted from a newly loaded unit's priority. It is above 1, because in the middle of a pass the counts of
# units that are used equally often differ by one.
_NEWCOMER_PENALTY = 2
# All counts are halved when the units have had this many uses on average, so that old uses count for less.
_DECAY_AFTER_USES = 64


@dataclass(eq=False)
class Unit:
    stored: Sequence[Matrix]
    ready: Sequence[Matrix] | None = None  # while it is in memory
    uses: float = 0
    priority: float = 0


class Residency:
    def __init__(self, files: MappedFiles, device: torch.device, dtype: torch.dtype | None) -> None:
        """`dtype` is what plain weights must be cast to, if anything."""
        self._files = files
        self._device = device
        self._dtype = dtype
        self._units: dict[object, Unit] = {}
        # A heap with the next unit to evict on top. A unit's priority may have risen since it was pushed.
        self._resident: list[tuple[float, int, Unit]] = []
        self._arrivals = itertools.count()
        self._uses = 0
        self._upload = _Upload(device) if device.type == "cuda" else None

    def unit(self, *stored: Matrix) -> Unit:
        key = parts(stored[0])[0].data_ptr(), stored[0].shape, len(stored)
        return self._units.get(key) or self._units.setdefault(key, Unit(stored))

    @contextlib.contextmanager
    def using(self, units: Sequence[Unit]) -> Iterator[list[Sequence[Matrix]]]:
        """Loads the units and yields their matrices. They stay in memory afterwards, until `evict` chooses them."""
        ready = []
        for unit in units:
            unit.uses += 1
            unit.priority = unit.uses
            if unit.ready is None:
                unit.ready = [self._load(matrix) for matrix in unit.stored]
                unit.priority = unit.uses - _NEWCOMER_PENALTY
                heapq.heappush(self._resident, (unit.priority, -next(self._arrivals), unit))
            ready.append(unit.ready)
        with self._upload.awaited() if self._upload else contextlib.nullcontext():
            yield ready
        self._uses += len(units)
        if self._uses > _DECAY_AFTER_USES * len(self._units):
            self._decay()

    def settle(self, units: Sequence[Unit]) -> None:
        """Lifts the penalty from newly loaded units, once they have survived the eviction after their first use."""
        for unit in units:
            unit.priority = unit.uses

    def evict(self) -> bool:
        """Evicts the unit with the lowest priority. Returns False if none is in memory."""
        while self._resident:
            priority, arrival, unit = heapq.heappop(self._resident)
            if unit.priority > priority:
                heapq.heappush(self._resident, (unit.priority, arrival, unit))
                continue
            unit.ready = None
            if self._device.type == "cpu":
                for part in itertools.chain.from_iterable(map(tensors_of, unit.stored)):
                    self._files.release(part)
            return True
        return False

    def read_ahead(self, matrices: Sequence[Matrix]) -> None:
        for values in itertools.chain.from_iterable(map(tensors_of, matrices)):
            if file := self._files.holding(values):
                file.read_ahead(span_of(values))

    def _load(self, matrix: Matrix) -> Matrix:
        values = parts(matrix)[0]
        dtype = self._dtype if isinstance(matrix, Tensor) and self._dtype else values.dtype
        moved = self._upload(values, dtype) if self._upload else values.to(self._device, dtype)
        if moved is not values and moved.is_cpu:
            self._files.release(values)
        if isinstance(matrix, Tensor):
            return moved
        return replace(matrix, values=moved).to(self._device)

    def _decay(self) -> None:
        self._uses //= 2
        for unit in self._units.values():
            unit.uses = unit.uses / 2
            unit.priority = unit.priority / 2
        self._resident = [(priority / 2, arrival, unit) for priority, arrival, unit in self._resident]


class _Upload:
    """Copies weights to a GPU on a separate stream, so that the next ones arrive while the current ones are in use."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._running = deque[Any]()

    def __call__(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        while len(self._running) > 1:  # Keep the host from running far ahead and piling up copies on the GPU.
            self._running.popleft().synchronize()
        staged = values.pin_memory()  # A copy straight from the mapped file would hold up the host, and be slower.
        with torch.cuda.stream(self._stream):
            copy = staged.to(self._device, dtype, non_blocking=True)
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
