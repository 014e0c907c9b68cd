"""The limit of `max_memory`. Work says what it is about to allocate, and weights that were being kept make way.

What is in use is measured, never added up, so the caller's own data and the allocator's waste count too.
"""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator

from zoo.errors import InputError, MemoryBudgetError
from zoo.memory.meters import Meter, ProcessMeter
from zoo.memory.room import UNLIMITED, Room
from zoo.sizes import format_size

_SLACK = 24 << 20  # A job is let in with this to spare, so that none of its steps is refused.
_NOISE = 40 * 10**6  # Two runs of one program differ by less.


class Budget(Room):
    limited = True

    def __init__(self, limit: int, meter: Meter, window: int, evict: Callable[[], bool]) -> None:
        """`window` is set aside for the weights in use. `evict` gives up one that is kept, if any is."""
        self.limit, self.lock = limit, threading.RLock()
        self._meter, self._margin, self._evict = meter, window + meter.headroom, evict
        self._held: dict[int, int] = {}  # by thread
        self._process = os.getpid()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Room, ()  # The limit is on this process, and a processor goes to others.

    @property
    def on_host(self) -> Room:
        return self if isinstance(self._meter, ProcessMeter) and os.getpid() == self._process else UNLIMITED

    @contextlib.contextmanager
    def hold(self, size: int = 0, job: str = "this call") -> Iterator[None]:
        thread = threading.get_ident()
        outer = self._held.get(thread, 0)
        try:
            self.expect(size, job)
            yield
        finally:
            with self.lock:
                self._held[thread] = outer
                if not outer:
                    del self._held[thread]

    def expect(self, size: int, job: str = "this call") -> None:
        with self.lock:
            self._held[threading.get_ident()] = size
            if self.make_room() and (short := self.make_room(thoroughly=True)):
                raise self._refusal(short + self._reserve(), job)

    def spare(self, wanted: int) -> int:
        with self.lock:
            return wanted - self.make_room(wanted + self._reserve())

    def require(self, size: int, job: str) -> None:
        with self.lock:
            if self.spare(size) < size and (short := self.make_room(size + self._reserve(), thoroughly=True)):
                raise self._refusal(short, job)

    def refuse_if_limited(self, action: str, cure: str = "load the model without it") -> None:
        raise InputError(f"{action} cannot be combined with max_memory; {cure}")

    def make_room(self, extra: int = 0, *, thoroughly: bool = False) -> int:
        """Evict weights until all that is held fits, and `extra` too. Returns the bytes that are still lacking."""
        allowed = self.limit - self._margin - sum(self._held.values()) - extra
        while self._meter.used() > allowed:
            if not self._evict():
                self._meter.compact(thoroughly=thoroughly)
                return max(0, self._meter.used() - allowed)
        return 0

    def _reserve(self) -> int:
        return _SLACK + self._meter.still_to_come()

    def _refusal(self, short: int, job: str) -> MemoryBudgetError:
        megabytes = math.ceil((self.limit + short + _NOISE) / 10**7) * 10
        return MemoryBudgetError(
            f'{job} needs max_memory="{megabytes}MB" or more, of which {format_size(self._meter.used())} are in use '
            "without any weights",
            megabytes * 10**6,
        )
