"""What sequences have read: pages for the states that grow, such as keys, and one slot for those of fixed size.

A fork shares both. A shared page is copied before it is written. A slot is never written in place: a pass reads one
slot and writes another, which replaces the first only if the pass succeeds.

A sequence forgets a page before the store frees it, so Ctrl-C between the two wastes the page and cannot free it twice.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.cache.store import Store, is_out_of_memory
from zoo.errors import CacheFullError
from zoo.kernels import PageTable
from zoo.kernels.int8_pages import row_width
from zoo.models.batch import Stored
from zoo.models.layers.state import PAGE_SIZE, PagedState, SlotState, State
from zoo.models.positions import Cursor
from zoo.sizes import format_size

_STATE_SHARE = 0.25  # Of cache_memory, for slots. It is fixed, because a store that has grown keeps its memory.
_SHARE_OF_FREE_MEMORY = 0.85  # The rest is for activations, recorded steps and the copies that growth makes.
_FIRST_TOKENS, _FIRST_STATES = 8192, 8
_CURE = 'use a narrower cache_dtype, such as "int8", or drop caches and streams that are no longer needed'


@dataclass
class CachedSequence:
    """What a pool holds of one sequence."""

    pages: list[int] = field(default_factory=list)  # its block table
    length: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    state: int | None = None  # its slot
    next_state: int | None = None  # the slot that a pass is writing
    state_after_next: int | None = None  # and that of a pass which was queued behind it


class Pool:
    """Grows with use, up to `limit` bytes. Growth moves the memory, so passes take turns under `lock`.

    With no limit it keeps to a share of what `free_memory` reports, if that is given. The pools of a mesh work in
    `lockstep`: no request may wait on one rank alone, so running out of memory is raised as it comes. With `int8`,
    the states that can be are kept so, and `dtype` is that of the others.
    """

    def __init__(
        self, declared: Sequence[State], device: torch.device, dtype: torch.dtype, limit: int | None,
        frugal: bool = False, *, free_memory: Callable[[], int] | None = None, lockstep: bool = False,
        int8: bool = False,
    ) -> None:  # fmt: skip
        self.declared, self.device, self.dtype = declared, device, dtype
        self.lockstep = lockstep
        self.int8 = int8
        self._frugal = frugal
        self._free_memory = free_memory if limit is None and not (frugal or lockstep) else None
        self._starved: set[Store] = set()  # those whose last growth ran out of memory
        self.lock = threading.RLock()
        self.last_queued: torch.cuda.Event | None = None  # the end of a pass that the host did not wait for
        self.reclaim: weakref.WeakMethod[Callable[[], bool]] | None = None  # frees something, or says that it cannot

        paged = [state for state in dict.fromkeys(declared) if isinstance(state, PagedState)]
        self._slotted = [state for state in dict.fromkeys(declared) if isinstance(state, SlotState)]
        dtypes = [torch.int8 if int8 and state.takes_int8 else dtype for state in paged]
        self.pages = Store(list(zip(map(_page_shape, paged, dtypes), dtypes, strict=True)), device, frugal)
        self.states = Store([(state.shape, state.dtype) for state in self._slotted], device, frugal)
        tensors = [*self.pages.tensors, *self.states.tensors]
        self._tensors: dict[Hashable, Tensor] = dict(zip([*paged, *self._slotted], tensors, strict=True))
        self.has_pages, self.has_slots = bool(paged), bool(self._slotted)

        if limit is not None and self.has_slots:
            share = limit * _STATE_SHARE if self.has_pages else limit
            self.states.max_size = min(limit // self.states.row_bytes, max(2, int(share // self.states.row_bytes)))
            limit -= int(self.states.max_size) * self.states.row_bytes
        if limit is not None and self.has_pages:
            self.pages.max_size = limit // self.pages.row_bytes
        self.follow_free_memory()

    def start_large(self) -> None:
        """For a GPU, where each growth costs all captured graphs: begin with room for a few usual replies."""
        self.pages.first_size = int(min(_FIRST_TOKENS // PAGE_SIZE, self.pages.max_size / 4))
        self.states.first_size = int(min(_FIRST_STATES, self.states.max_size / 4))

    def follow_free_memory(self) -> None:
        """Set the default limit anew, since the rest of the program takes and frees memory too."""
        if self._free_memory is None:
            return
        pages, states = self.pages, self.states
        held = pages.size * pages.row_bytes + states.size * states.row_bytes
        limit = int(_SHARE_OF_FREE_MEMORY * (held + self._free_memory()))
        if self.has_slots:
            states.max_size = max(2, states.size, (limit - pages.size * pages.row_bytes) // states.row_bytes)
        if self.has_pages:
            pages.max_size = max(pages.size, (limit - max(2, states.size) * states.row_bytes) // pages.row_bytes)

    @property
    def max_tokens(self) -> float:
        return self.pages.max_size * PAGE_SIZE

    def bytes_to_add(self, lengths: Sequence[int], running: Sequence[CachedSequence] = ()) -> int:
        """The memory that growing could take, for sequences of these lengths in place of `running`."""
        pages = sum(_pages_for(length) + 1 for length in lengths) - sum(len(sequence.pages) for sequence in running)
        states = 2 * len(lengths) - sum(len(_present(sequence.state, sequence.next_state)) for sequence in running)
        return self.pages.bytes_to_add(pages) + self.states.bytes_to_add(states)

    def bytes_to_extend(self, sequences: Sequence[CachedSequence], counts: Sequence[int]) -> int:
        lengths = [sequence.length + count for sequence, count in zip(sequences, counts, strict=True)]
        return self.bytes_to_add(lengths, sequences)

    def shrink(self) -> None:
        """In a frugal pool, before new work: give back the memory of a store that no sequence uses."""
        with self.lock:
            for store in (self.pages, self.states):
                if self._frugal and not store.in_use:
                    store.shrink()

    def give_back(self) -> None:
        """After memory ran out: give back all that can be given without moving a sequence."""
        with self.lock:
            self.pages.shrink()
            self.states.shrink()
            self.allow_growth()

    def allow_growth(self) -> None:
        """Let requests that can wait try to grow the pool again, which they stop doing when memory has run out."""
        self._starved.clear()

    def require_room(self, tokens: int) -> None:
        self._require_states(2)
        self._require_pages(_pages_for(tokens))

    def has_room(self, sequence: CachedSequence, count: int, spare: int) -> bool:
        """Whether `count` more tokens could be stored with `spare` pages to spare, once what can be reclaimed is."""
        pages = _pages_for(sequence.length + count) - sequence.length // PAGE_SIZE + spare
        while self.pages.in_use + pages > self._reach(self.pages) or self.states.in_use + 2 > self._reach(self.states):
            if not self._reclaim():
                return False
        return True

    def _reach(self, store: Store) -> float:
        return store.size if store in self._starved else store.max_size

    def reserve(self, sequence: CachedSequence, count: int, *, can_wait: bool = False) -> None:
        """Make room for `count` more tokens. If it raises, `trim` gives back what it took.

        Where memory is too short for the usual growth, only a sequence that cannot wait gets a smaller one.
        """
        while True:
            try:
                return self._reserve(sequence, count, insist=self.lockstep)
            except CacheFullError:
                if self._reclaim():
                    continue
                if can_wait:
                    raise
            return self._reserve(sequence, count, insist=True)

    def reserve_ahead(self, sequence: CachedSequence) -> CachedSequence:
        """Make room for the token after the one that is reserved. Returns the sequence as that token's pass sees it."""
        self._reserve(sequence, 2, insist=False)
        if self.has_slots and sequence.state_after_next is None:
            (sequence.state_after_next,) = self._take(self.states, 1, insist=False)
        return CachedSequence(
            sequence.pages, sequence.length + 1, sequence.cursor, sequence.next_state, sequence.state_after_next
        )

    def _reclaim(self) -> bool:
        free = self.reclaim and self.reclaim()
        return bool(free and free())

    def _reserve(self, sequence: CachedSequence, count: int, insist: bool) -> None:
        if self.last_queued is not None:  # The pass that this is for may run on another stream.
            torch.cuda.current_stream(self.device).wait_event(self.last_queued)
        if self.has_slots and sequence.next_state is None:
            (sequence.next_state,) = self._take(self.states, 1, insist)
        pages, last = sequence.pages, sequence.length // PAGE_SIZE
        if sequence.length % PAGE_SIZE and self.pages.is_shared(pages[last]):
            shared, pages[last] = pages[last], self._copy(pages[last], insist)
            self.pages.leave([shared])
        pages += self._take(self.pages, max(0, _pages_for(sequence.length + count) - len(pages)), insist)

    def trim(self, sequence: CachedSequence) -> None:
        """Give back what was reserved and not filled."""
        with self.lock:
            kept = _pages_for(sequence.length)
            pages, states = sequence.pages[kept:], _present(sequence.next_state, sequence.state_after_next)
            sequence.pages, sequence.next_state, sequence.state_after_next = sequence.pages[:kept], None, None
            self.pages.leave(pages)
            self.states.leave(states)

    def describe(self, indices: Sequence[Tensor], snapshots: Sequence[Tensor] = ()) -> Stored:
        """A batch's view of the pool, from the arrays of `locate`. `snapshots` has a tensor for each slot state."""
        slots, table, lengths, read, write = indices
        by_state: dict[Hashable, Tensor] = dict(zip(self._slotted, snapshots, strict=False))
        return Stored(self._tensors, PageTable(table, lengths), slots, read, write, by_state)

    @contextlib.contextmanager
    def extending(self, sequences: Sequence[CachedSequence], counts: Sequence[int]) -> Iterator[Stored]:
        """Reserve room for the pass within `with`. If the pass fails, the room is given back."""
        with self.lock:
            try:
                for sequence, count in zip(sequences, counts, strict=True):
                    self.reserve(sequence, count)
                yield self.describe([torch.tensor(array, device=self.device) for array in locate(sequences, counts)])
            except BaseException:
                for sequence in sequences:
                    self.trim(sequence)
                raise

    def advance(self, sequence: CachedSequence, count: int, cursor: Cursor | None = None) -> None:
        """Count the tokens of a pass that has succeeded. Until then the sequence stays as it was."""
        with self.lock:
            old = _present(sequence.state)
            later = sequence.state_after_next
            sequence.state, sequence.next_state, sequence.state_after_next = sequence.next_state, later, None
            sequence.length += count
            sequence.cursor = cursor or sequence.cursor
            self.states.leave(old)

    def fork(self, sequence: CachedSequence, length: int | None = None) -> CachedSequence:
        """A sequence that shares the first `length` tokens of this one. With a slot, that must be all of them."""
        with self.lock:
            length = sequence.length if length is None else length
            twin = CachedSequence(sequence.pages[: _pages_for(length)], length, sequence.cursor, sequence.state)
            self.pages.share(twin.pages)
            self.states.share(_present(twin.state))
            return twin

    def release(self, sequences: Sequence[CachedSequence]) -> None:
        with self.lock:
            for sequence in sequences:
                pages, states = sequence.pages, _present(sequence.state, sequence.next_state, sequence.state_after_next)
                sequence.pages, sequence.state, sequence.next_state, sequence.state_after_next = [], None, None, None
                self.pages.leave(reversed(pages))
                self.states.leave(states)

    def _copy(self, shared: int, insist: bool) -> int:
        (page,) = self._take(self.pages, 1, insist)
        for tensor in self.pages.tensors:
            tensor[page] = tensor[shared]
        return page

    def _take(self, store: Store, count: int, insist: bool) -> list[int]:
        needed = store.in_use + count
        if needed <= store.size:
            return store.take(count)
        self.follow_free_memory()
        (self._require_pages if store is self.pages else self._require_states)(needed)
        refusal = CacheFullError(
            f"{self.device} is out of memory for a cache of {format_size(needed * store.row_bytes)}; "
            f"shorten the prompt, {_CURE}"
        )
        if store in self._starved and not insist:
            raise refusal
        try:
            rows = store.take(count, insist=insist)
        except Exception as error:
            if self.lockstep or not is_out_of_memory(error):
                raise
            self._starved.add(store)
            raise refusal from error
        self._starved.discard(store)
        return rows

    def _require_pages(self, count: int) -> None:
        if count > self.pages.max_size:
            size = format_size(count * self.pages.row_bytes)
            raise self._refusal(
                f"keys and values for {count * PAGE_SIZE:,} tokens need {size}",
                f", more than cache_memory leaves them; raise it, {_CURE}",
            )

    def _require_states(self, count: int) -> None:
        if count > self.states.max_size:
            size = format_size(math.ceil(count * self.states.row_bytes / _STATE_SHARE))
            raise self._refusal(
                f"{count} recurrent states (two for each running sequence) need a cache_memory of {size}",
                ", of which they get a quarter; raise it, or drop caches and streams that are no longer needed",
            )

    def _refusal(self, need: str, within_a_given_limit: str) -> CacheFullError:
        if self._free_memory is None:
            return CacheFullError(need + within_a_given_limit)
        return CacheFullError(
            f"{need}, and by default the cache takes up to {_SHARE_OF_FREE_MEMORY:.0%} of the free memory of "
            f"{self.device}; set cache_memory, {_CURE}"
        )


def free_gpu_memory(device: torch.device) -> int:
    """The bytes that PyTorch could still allocate on the card: those that are free, and those that it keeps unused."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def locate(
    sequences: Sequence[CachedSequence | None], counts: Sequence[int], narrowest: int = 8
) -> list[NDArray[np.int32]]:
    """The slots, page table, lengths, and states to read and to write, for a pass over tokens that have room.

    None stands for a row that only fills a fixed shape: it writes nothing, and what it reads is never used.
    """
    rows = [sequence or CachedSequence() for sequence in sequences]
    lengths = [sequence.length + count for sequence, count in zip(rows, counts, strict=True)]
    # A power of two, so that the table's shape lasts for many steps.
    table = np.zeros((len(rows), max(narrowest, 1 << (_pages_for(max(lengths)) - 1).bit_length())), np.int32)
    slots = []
    for row, sequence, length in zip(table, rows, lengths, strict=True):
        pages, places = sequence.pages[: _pages_for(length)], range(sequence.length, length)
        row[: len(pages)] = pages
        slots += [pages[place // PAGE_SIZE] * PAGE_SIZE + place % PAGE_SIZE if pages else -1 for place in places]
    read = [-1 if sequence.state is None else sequence.state for sequence in rows]
    write = [-1 if sequence.next_state is None else sequence.next_state for sequence in rows]
    return [np.asarray(values, np.int32) for values in (slots, table, lengths, read, write)]


def _page_shape(state: PagedState, dtype: torch.dtype) -> tuple[int, ...]:
    return *state.shape[:-1], PAGE_SIZE // state.tokens_per_row, row_width(state.shape[-1], dtype)


def _pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_SIZE)


def _present(*slots: int | None) -> list[int]:
    return [slot for slot in slots if slot is not None]
