"""What sequences have read: pages of keys and values for attention, and one slot of state for the delta rule.

A fork shares both. A shared page is copied before it is written. A state is never written in place: a pass reads one
slot and writes another, which replaces the first only if the pass succeeds.
"""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zoo.errors import CacheFullError
from zoo.kernels import Pages, PageTable, States
from zoo.models.batch import Stored
from zoo.models.config import Config
from zoo.models.positions import Cursor
from zoo.models.store import Store
from zoo.sizes import format_size

PAGE_SIZE = 16
_NARROWEST_TABLE = 8
_STATE_SHARE = 0.25  # Of a hybrid's cache_memory. Fixed, because a store that has grown never gives memory back.
_CURE = "raise it, use a 16-bit cache_dtype, or drop caches and streams that are no longer needed"


@dataclass
class History:
    """What a pool holds of one sequence."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    state: int | None = None
    next_state: int | None = None  # the slot that a pass is writing


class Pool:
    """Grows with use, up to `limit` bytes. Growth moves the memory, so passes take turns under `lock`."""

    def __init__(
        self, config: Config, device: torch.device, dtype: torch.dtype, limit: int | None, frugal: bool = False
    ) -> None:
        self.device, self.dtype = device, dtype
        self.lock = threading.RLock()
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

    @property
    def most_tokens(self) -> float:
        return self.pages.most * PAGE_SIZE

    def fits(self, lengths: Sequence[int], running: Sequence[History]) -> bool:
        """Whether sequences of these lengths could run together, beside what others than `running` hold."""
        pages = self.pages.in_use - sum(len(history.pages) for history in running)
        states = self.states.in_use - sum(len(_present(history.state, history.next_state)) for history in running)
        return (
            pages + sum(map(_pages_for, lengths)) <= self.pages.most and states + 2 * len(lengths) <= self.states.most
        )

    def bytes_to_add(self, lengths: Sequence[int], running: Sequence[History] = ()) -> int:
        """The memory that growing could take, for sequences of these lengths in place of `running`."""
        pages = sum(_pages_for(length) + 1 for length in lengths) - sum(len(history.pages) for history in running)
        states = 2 * len(lengths) - sum(len(_present(history.state, history.next_state)) for history in running)
        return self.pages.bytes_to_add(pages) + self.states.bytes_to_add(states)

    def bytes_to_extend(self, histories: Sequence[History], counts: Sequence[int]) -> int:
        return self.bytes_to_add([own.length + count for own, count in zip(histories, counts, strict=True)], histories)

    def shrink(self) -> None:
        with self.lock:
            self.pages.shrink()
            self.states.shrink()

    def require_room(self, tokens: int) -> None:
        self._require_states(2)
        self._require_pages(_pages_for(tokens))

    def reserve(self, histories: Sequence[History], counts: Sequence[int]) -> Stored:
        """Make room for `counts` more tokens in each history, and describe where everything is."""
        slots, lengths = [], []
        for history, count in zip(histories, counts, strict=True):
            if self._scanning and history.next_state is None:
                self._require_states(self.states.in_use + 1)
                (history.next_state,) = self.states.take(1)
            pages, length, last = history.pages, history.length + count, history.length // PAGE_SIZE
            if history.length % PAGE_SIZE and self.pages.is_shared(pages[last]):
                pages[last] = self._private_copy(pages[last])
            pages += self._take_pages(_pages_for(length) - len(pages))
            slots += [pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in range(history.length, length)]
            lengths.append(length)

        # A power of two, so that the table's shape lasts for many steps.
        widest = max(_NARROWEST_TABLE, *(1 << (len(history.pages) - 1).bit_length() for history in histories))
        rows = [history.pages + [0] * (widest - len(history.pages)) for history in histories]
        memory = iter(self.pages.tensors)
        layers = {index: Pages(next(memory), next(memory)) for index in self._attending}
        table = PageTable(self._indices(rows), self._indices(lengths))
        return Stored(layers, table, self._indices(slots), self._states(histories))

    @contextlib.contextmanager
    def extending(self, histories: Sequence[History], counts: Sequence[int]) -> Iterator[Stored]:
        """`reserve` for the length of a pass. If that fails, what it took is given back."""
        with self.lock:
            try:
                yield self.reserve(histories, counts)
            except BaseException:
                for history in histories:
                    kept = _pages_for(history.length)
                    self.pages.leave(history.pages[kept:])
                    self.states.leave(_present(history.next_state))
                    history.pages, history.next_state = history.pages[:kept], None
                raise

    def advance(self, history: History, count: int, cursor: Cursor) -> None:
        """Called once a pass has succeeded, so a pass that fails leaves the sequence as it was."""
        with self.lock:
            self.states.leave(_present(history.state))
            history.state, history.next_state = history.next_state, None
            history.length += count
            history.cursor = cursor

    def fork(self, history: History) -> History:
        with self.lock:
            twin = History(history.pages[: _pages_for(history.length)], history.length, history.cursor, history.state)
            self.pages.share(twin.pages)
            self.states.share(_present(twin.state))
            return twin

    def release(self, histories: Sequence[History]) -> None:
        with self.lock:
            for history in histories:
                self.pages.leave(reversed(history.pages))
                self.states.leave(_present(history.state, history.next_state))
                history.pages, history.state, history.next_state = [], None, None

    def _indices(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _states(self, histories: Sequence[History]) -> dict[int, tuple[States, States]]:
        if not self._scanning:
            return {}
        read = self._indices([-1 if history.state is None else history.state for history in histories])
        write = self._indices([history.next_state for history in histories])
        each = (States(tensor, tensor, read, write) for tensor in self.states.tensors)
        return {index: (next(each), next(each)) for index in self._scanning}

    def _private_copy(self, shared: int) -> int:
        (page,) = self._take_pages(1)
        for tensor in self.pages.tensors:
            tensor[page] = tensor[shared]
        self.pages.leave([shared])
        return page

    def _take_pages(self, count: int) -> list[int]:
        self._require_pages(self.pages.in_use + count)
        return self.pages.take(count)

    def _require_pages(self, count: int) -> None:
        if count > self.pages.most:
            size = format_size(count * self.pages.row_bytes)
            raise CacheFullError(
                f"keys and values for {count * PAGE_SIZE:,} tokens need {size}, "
                f"more than cache_memory leaves them; {_CURE}"
            )

    def _require_states(self, count: int) -> None:
        if count > self.states.most:
            size = format_size(math.ceil(count * self.states.row_bytes / _STATE_SHARE))
            raise CacheFullError(
                f"{count} recurrent states (two for each running sequence) need a cache_memory of {size}, "
                "of which they get a quarter; raise it, or drop caches and streams that are no longer needed"
            )


def _pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_SIZE)


def _present(*slots: int | None) -> list[int]:
    return [slot for slot in slots if slot is not None]
