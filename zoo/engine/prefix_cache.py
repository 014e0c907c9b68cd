"""What earlier requests have read, kept for later ones that begin alike.

Keys and values can be cut anywhere. A recurrent state cannot, so a hybrid's entry serves only a prompt that begins with
all of it, and requests leave entries where others are likely to continue.
"""

import weakref
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from zoo.cache.pool import PAGE_SIZE, CachedSequence, Pool
from zoo.engine.request import DraftState, Request
from zoo.models.positions import common_length

MOST_ENTRIES = 64


@dataclass(eq=False)
class _Entry:
    keys: NDArray[np.int64]
    history: CachedSequence
    trail: DraftState | None

    @property
    def divisible(self) -> bool:
        return self.history.state is None and self.trail is None


class PrefixCache:
    """The least recently used entries go first: past `limit` bytes, and whenever the pool needs their room."""

    def __init__(self, pool: Pool, limit: int) -> None:
        self._pool, self.limit = pool, limit
        self.head_pool: Pool | None = None
        self._entries: list[_Entry] = []
        pool.reclaim = weakref.WeakMethod(self.evict)

    @property
    def bytes(self) -> int:
        pages = set[int]().union(*(entry.history.pages for entry in self._entries))
        return len(pages) * self._page_bytes + len(self._entries) * self._pool.states.row_bytes

    @property
    def _page_bytes(self) -> int:
        return sum(pool.pages.row_bytes for pool in (self._pool, self.head_pool) if pool)

    def resume(self, request: Request) -> None:
        """Give a request that holds nothing the longest beginning that is known, and the marks for its own."""
        keys, best, length, parting = request.keys()[:-1], None, 0, 0  # The last token must run, for its logits.
        for entry in self._entries:
            common = common_length(keys, entry.keys)
            usable = common if entry.divisible or common == len(entry.keys) else 0
            if usable > length and (entry.trail or not request.uses_head):
                best, length = entry, usable
            parting = max(parting, common)
        if best:
            self._entries = [*(entry for entry in self._entries if entry is not best), best]
            trail = self._fork(best.trail) if request.uses_head else None
            request.history, request.trail = self._pool.fork(best.history, length), trail
        whole = not (self._pool.states.tensors or request.uses_head)
        wanted = [len(request.layout.keys)] if whole else [request.boundary, parting]
        request.marks = {mark for mark in wanted if mark >= length + PAGE_SIZE}

    def keep(self, request: Request) -> None:
        if not request.history or request.stored < PAGE_SIZE or not self.limit:
            return
        fitting = (self.limit - self._pool.states.row_bytes) // max(1, self._page_bytes) * PAGE_SIZE
        if fitting < request.stored and (fitting < PAGE_SIZE or request.history.state is not None or request.trail):
            return  # It would only push the others out.
        keys = request.keys()[: min(fitting, request.stored)].copy()
        new = _Entry(keys, self._pool.fork(request.history, len(keys)), self._fork(request.trail))
        covered = [
            entry
            for entry in self._entries
            if common_length(keys, entry.keys) == len(entry.keys)
            and (
                (new.divisible and entry.divisible) or (len(keys) == len(entry.keys) and (new.trail or not entry.trail))
            )
        ]
        self._entries.append(new)
        for entry in covered:
            self._drop(entry)
        while len(self._entries) > MOST_ENTRIES or self.bytes > self.limit:
            self.evict()

    def evict(self) -> bool:
        if self._entries:
            self._drop(self._entries[0])
            return True
        return False

    def clear(self) -> None:
        while self.evict():
            pass

    def _fork(self, trail: DraftState | None) -> DraftState | None:
        return DraftState(self.head_pool.fork(trail.history), trail.hidden) if trail and self.head_pool else None

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        self._pool.release([entry.history])
        if entry.trail and self.head_pool:
            self.head_pool.release([entry.trail.history])
