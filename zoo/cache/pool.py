"""What sequences have read: pages of keys and values for attention, and one slot of state for the delta rule.

A fork shares both. A shared page is copied before it is written. A state is never written in place: a pass reads one
slot and writes another, which replaces the first only if the pass succeeds.

A history forgets a row before the store hears of it. Ctrl-C between the two wastes the row, and cannot free it twice.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.cache.store import Store, is_out_of_memory
from zoo.errors import CacheFullError
from zoo.kernels import Pages, PageTable, States
from zoo.models.batch import Stored
from zoo.models.config import Config
from zoo.models.positions import Cursor
from zoo.sizes import format_size

PAGE_SIZE = 16
_STATE_SHARE = 0.25  # Of a hybrid's cache_memory. Fixed, because a store that has grown keeps its memory.
_SHARE_OF_FREE_MEMORY = 0.85  # The rest is for activations, recorded steps and the copies that growth makes.
_CURE = "use a 16-bit cache_dtype, or drop caches and streams that are no longer needed"


@dataclass
class CachedSequence:
    """What a pool holds of one sequence."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    state: int | None = None
    next_state: int | None = None  # the slot that a pass is writing


class Pool:
    """Grows with use, up to `limit` bytes. Growth moves the memory, so passes take turns under `lock`.

    With no limit it keeps to a share of what `free_memory` reports, if that is given. The pools of a mesh work in
    `lockstep`: no request may wait on one rank alone, so running out of memory is raised as it comes.
    """

    def __init__(
        self, config: Config, device: torch.device, dtype: torch.dtype, limit: int | None, frugal: bool = False,
        *, free_memory: Callable[[], int] | None = None, lockstep: bool = False,
    ) -> None:  # fmt: skip
        self.device, self.dtype, self.lockstep, self._frugal = device, dtype, lockstep, frugal
        self._free_memory = free_memory if limit is None and not (frugal or lockstep) else None
        self._starved: set[Store] = set()  # whose last growth met out-of-memory
        self.lock = threading.RLock()
        self.reclaim: weakref.WeakMethod[Callable[[], bool]] | None = None  # frees something, or says that it cannot
        delta = config.delta
        self._scanning = sorted(delta.layers) if delta else []
        self._attending = [index for index in range(config.num_hidden_layers) if index not in self._scanning]
        page = (config.num_key_value_heads, PAGE_SIZE, config.head_dim)
        self.pages = Store([page, page] * len(self._attending), device, dtype, frugal)
        shapes: list[tuple[int, ...]] = []
        if delta:
            shapes += [(delta.conv_kernel_dim - 1, delta.conv_channels)]
            shapes += [(delta.num_value_heads, delta.key_head_dim, delta.value_head_dim)]
        self.states = Store(shapes * len(self._scanning), device, torch.float32, frugal)

        if limit is not None and self._scanning:
            share = limit * _STATE_SHARE if self._attending else limit
            self.states.most = min(limit // self.states.row_bytes, max(2, int(share // self.states.row_bytes)))
            limit -= int(self.states.most) * self.states.row_bytes
        if limit is not None and self._attending:
            self.pages.most = limit // self.pages.row_bytes
        self.follow_free_memory()

    def follow_free_memory(self) -> None:
        """Set the default limit anew, since the rest of the program takes and frees memory too."""
        if self._free_memory is None:
            return
        pages, states = self.pages, self.states
        held = pages.size * pages.row_bytes + states.size * states.row_bytes
        limit = int(_SHARE_OF_FREE_MEMORY * (held + self._free_memory()))
        if self._scanning:
            states.most = max(2, states.size, (limit - pages.size * pages.row_bytes) // states.row_bytes)
        if self._attending:
            pages.most = max(pages.size, (limit - max(2, states.size) * states.row_bytes) // pages.row_bytes)

    @property
    def most_tokens(self) -> float:
        return self.pages.most * PAGE_SIZE

    def bytes_to_add(self, lengths: Sequence[int], running: Sequence[CachedSequence] = ()) -> int:
        """The memory that growing could take, for sequences of these lengths in place of `running`."""
        pages = sum(_pages_for(length) + 1 for length in lengths) - sum(len(history.pages) for history in running)
        states = 2 * len(lengths) - sum(len(_present(history.state, history.next_state)) for history in running)
        return self.pages.bytes_to_add(pages) + self.states.bytes_to_add(states)

    def bytes_to_extend(self, histories: Sequence[CachedSequence], counts: Sequence[int]) -> int:
        return self.bytes_to_add([own.length + count for own, count in zip(histories, counts, strict=True)], histories)

    def shrink(self) -> None:
        """Under `max_memory`, before new work: give back the memory of a store that no sequence uses."""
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
        """After a growth has met out-of-memory, none is tried for requests that can wait until this is called."""
        self._starved.clear()

    def require_room(self, tokens: int) -> None:
        self._require_states(2)
        self._require_pages(_pages_for(tokens))

    def has_room(self, history: CachedSequence, count: int, spare: int) -> bool:
        """Whether `count` more tokens could be stored with `spare` pages to spare, once what can be reclaimed is."""
        pages = _pages_for(history.length + count) - history.length // PAGE_SIZE + spare
        while self.pages.in_use + pages > self._reach(self.pages) or self.states.in_use + 2 > self._reach(self.states):
            if not self._reclaim():
                return False
        return True

    def _reach(self, store: Store) -> float:
        return store.size if store in self._starved else store.most

    def reserve(self, history: CachedSequence, count: int, *, can_wait: bool = False) -> None:
        """Make room for `count` more tokens. If it raises, `trim` gives back what it took.

        Where memory is too short for the usual growth, only a sequence that cannot wait gets a smaller one.
        """
        while True:
            try:
                return self._reserve(history, count, insist=self.lockstep)
            except CacheFullError:
                if self._reclaim():
                    continue
                if can_wait:
                    raise
            return self._reserve(history, count, insist=True)

    def _reclaim(self) -> bool:
        free = self.reclaim and self.reclaim()
        return bool(free and free())

    def _reserve(self, history: CachedSequence, count: int, insist: bool) -> None:
        if self._scanning and history.next_state is None:
            (history.next_state,) = self._take(self.states, 1, insist)
        pages, last = history.pages, history.length // PAGE_SIZE
        if history.length % PAGE_SIZE and self.pages.is_shared(pages[last]):
            shared, pages[last] = pages[last], self._copy(pages[last], insist)
            self.pages.leave([shared])
        pages += self._take(self.pages, max(0, _pages_for(history.length + count) - len(pages)), insist)

    def trim(self, history: CachedSequence) -> None:
        """Give back what was reserved and not filled."""
        with self.lock:
            kept = _pages_for(history.length)
            pages, states = history.pages[kept:], _present(history.next_state)
            history.pages, history.next_state = history.pages[:kept], None
            self.pages.leave(pages)
            self.states.leave(states)

    def describe(self, indices: Sequence[Tensor], snapshots: Sequence[Tensor] = ()) -> Stored:
        """From the arrays of `locate`, on the device. `snapshots` has a tensor for each one of `states`."""
        slots, table, lengths, read, write = indices
        memory, states = iter(self.pages.tensors), (States(x, x, read, write) for x in self.states.tensors)
        return Stored(
            {index: Pages(next(memory), next(memory)) for index in self._attending},
            PageTable(table, lengths),
            slots,
            {index: (next(states), next(states)) for index in self._scanning},
            {index: snapshots[2 * i : 2 * i + 2] for i, index in enumerate(self._scanning) if snapshots},
        )

    @contextlib.contextmanager
    def extending(self, histories: Sequence[CachedSequence], counts: Sequence[int]) -> Iterator[Stored]:
        """Room for the length of a pass. If that fails, what it took is given back."""
        with self.lock:
            try:
                for history, count in zip(histories, counts, strict=True):
                    self.reserve(history, count)
                yield self.describe([torch.tensor(own, device=self.device) for own in locate(histories, counts)])
            except BaseException:
                for history in histories:
                    self.trim(history)
                raise

    def advance(self, history: CachedSequence, count: int, cursor: Cursor | None = None) -> None:
        """Called once a pass has succeeded, so a pass that fails leaves the sequence as it was."""
        with self.lock:
            old = _present(history.state)
            history.state, history.next_state = history.next_state, None
            history.length += count
            history.cursor = cursor or history.cursor
            self.states.leave(old)

    def fork(self, history: CachedSequence, length: int | None = None) -> CachedSequence:
        """Of its first `length` tokens, which with a recurrent state must be all."""
        with self.lock:
            length = history.length if length is None else length
            twin = CachedSequence(history.pages[: _pages_for(length)], length, history.cursor, history.state)
            self.pages.share(twin.pages)
            self.states.share(_present(twin.state))
            return twin

    def release(self, histories: Sequence[CachedSequence]) -> None:
        with self.lock:
            for history in histories:
                pages, states = history.pages, _present(history.state, history.next_state)
                history.pages, history.state, history.next_state = [], None, None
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
        if count > self.pages.most:
            size = format_size(count * self.pages.row_bytes)
            raise self._refusal(
                f"keys and values for {count * PAGE_SIZE:,} tokens need {size}",
                f", more than cache_memory leaves them; raise it, {_CURE}",
            )

    def _require_states(self, count: int) -> None:
        if count > self.states.most:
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
    histories: Sequence[CachedSequence | None], counts: Sequence[int], narrowest: int = 8
) -> list[NDArray[np.int32]]:
    """The slots, page table, lengths, and states to read and to write, for a pass over tokens that have room.

    None stands for a row that only fills a fixed shape: it writes nothing, and what it reads is never used.
    """
    rows = [history or CachedSequence() for history in histories]
    lengths = [history.length + count for history, count in zip(rows, counts, strict=True)]
    # A power of two, so that the table's shape lasts for many steps.
    table = np.zeros((len(rows), max(narrowest, 1 << (_pages_for(max(lengths)) - 1).bit_length())), np.int32)
    slots = []
    for row, history, length in zip(table, rows, lengths, strict=True):
        pages, places = history.pages[: _pages_for(length)], np.arange(history.length, length)
        row[: len(pages)] = pages
        slots.append(row[places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE if pages else np.full_like(places, -1))
    read, write = (
        [-1 if slot is None else slot for slot in own]
        for own in zip(*((h.state, h.next_state) for h in rows), strict=True)
    )
    return [np.asarray(own, np.int32) for own in (np.concatenate(slots), table, lengths, read, write)]


def _pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_SIZE)


def _present(*slots: int | None) -> list[int]:
    return [slot for slot in slots if slot is not None]
