"""What earlier requests have read, kept for later ones that begin alike.

Pages can be cut anywhere. A slot cannot, so an entry that has one serves only a prompt that begins with all of it, and
requests leave entries at the places where others are likely to continue.
"""

import weakref
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from zoo.cache.pool import CachedSequence, Pool
from zoo.engine.request import DraftState, Request
from zoo.models.layers.state import PAGE_SIZE
from zoo.models.positions import common_length
from zoo.models.revision import Revision

MAX_ENTRIES = 64


@dataclass(eq=False)
class _Entry:
    keys: NDArray[np.int64]
    sequence: CachedSequence
    draft_state: DraftState | None

    @property
    def can_be_cut(self) -> bool:
        return self.sequence.state is None and self.draft_state is None

    def covers(self, other: "_Entry") -> bool:
        """Whether it serves every prompt that the other entry does."""
        if common_length(self.keys, other.keys) < len(other.keys):
            return False
        if len(self.keys) == len(other.keys):
            return self.draft_state is not None or other.draft_state is None
        return self.can_be_cut and other.can_be_cut


class PrefixCache:
    """The least recently used entries go first: past `limit` bytes, and whenever the pool needs their room."""

    def __init__(self, pool: Pool, limit: int) -> None:
        self.limit = limit
        self.draft_pool: Pool | None = None
        self._pool = pool
        self._entries: list[_Entry] = []
        self._revision = Revision()
        pool.reclaim = weakref.WeakMethod(self.evict)

    @property
    def bytes(self) -> int:
        pages = set[int]().union(*(entry.sequence.pages for entry in self._entries))
        return len(pages) * self._page_bytes + len(self._entries) * self._pool.states.row_bytes

    @property
    def _page_bytes(self) -> int:
        return sum(pool.pages.row_bytes for pool in (self._pool, self.draft_pool) if pool)

    def follow(self, revision: Revision) -> None:
        """Drop all entries, unless they were computed with this revision of the network."""
        if revision is not self._revision:
            self.clear()
            self._revision = revision

    def resume(self, request: Request) -> None:
        """Give a waiting request the longest prefix that is known, and say where it should leave entries itself."""
        request.lengths_to_keep = set()
        request.revision = self._revision if self._revision.can_reuse_prefixes else None
        if request.revision is None:
            return
        keys = request.prefix_keys()[:-1]  # The last token must run, for its logits.
        keys = keys[: request.writer.first_unscored]
        best, best_length, longest_common = None, 0, 0
        for entry in self._entries:
            common = common_length(keys, entry.keys)
            usable = common if entry.can_be_cut or common == len(entry.keys) else 0
            if usable > best_length and (entry.draft_state or not request.uses_draft_head):
                best, best_length = entry, usable
            longest_common = max(longest_common, common)
        if best:
            self._entries = [*(entry for entry in self._entries if entry is not best), best]
            draft_state = self._fork(best.draft_state) if request.uses_draft_head else None
            request.sequence, request.draft_state = self._pool.fork(best.sequence, best_length), draft_state
        can_be_cut = not (self._pool.has_slots or request.uses_draft_head)
        wanted = [len(request.layout.keys)] if can_be_cut else [request.reusable_length, longest_common]
        request.lengths_to_keep = {length for length in wanted if length >= best_length + PAGE_SIZE}

    def keep(self, request: Request) -> None:
        """Remember what a request has read so far, if the network has not changed since it began."""
        if not request.sequence or request.cached_length < PAGE_SIZE or request.revision is not self._revision:
            return
        tokens_that_fit = (self.limit - self._pool.states.row_bytes) // max(1, self._page_bytes) * PAGE_SIZE
        can_be_cut = request.sequence.state is None and request.draft_state is None
        if tokens_that_fit < (PAGE_SIZE if can_be_cut else request.cached_length):
            return  # It would only push the others out.
        keys = request.prefix_keys()[: min(tokens_that_fit, request.cached_length)].copy()
        new = _Entry(keys, self._pool.fork(request.sequence, len(keys)), self._fork(request.draft_state))
        covered = [entry for entry in self._entries if new.covers(entry)]
        self._entries.append(new)
        for entry in covered:
            self._drop(entry)
        while len(self._entries) > MAX_ENTRIES or self.bytes > self.limit:
            self.evict()

    def evict(self) -> bool:
        """Drop the least recently used entry. False if there is none."""
        if self._entries:
            self._drop(self._entries[0])
            return True
        return False

    def clear(self) -> None:
        while self.evict():
            pass

    def _fork(self, state: DraftState | None) -> DraftState | None:
        return DraftState(self.draft_pool.fork(state.sequence), state.hidden) if state and self.draft_pool else None

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        self._pool.release([entry.sequence])
        if entry.draft_state and self.draft_pool:
            self.draft_pool.release([entry.draft_state.sequence])
