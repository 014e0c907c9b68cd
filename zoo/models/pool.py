"""The pages that hold keys and values, counted so that sequences can share them."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from zoo.errors import CacheFullError
from zoo.kernels import Pages, PageTable
from zoo.models.batch import Stored
from zoo.models.config import Config
from zoo.models.positions import Cursor
from zoo.sizes import format_size

PAGE_SIZE = 16


@dataclass
class History:
    """What a pool holds of one sequence."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    cursor: Cursor = field(default_factory=Cursor)

    def advance(self, count: int, cursor: Cursor) -> None:
        """Called once a pass has succeeded, so a pass that fails leaves the sequence as it was."""
        self.length += count
        self.cursor = cursor


class Pool:
    """Grows with use, up to `limit` bytes. Hold `lock` from `reserve` until the pass ends: growth moves the pages."""

    def __init__(self, config: Config, device: torch.device, dtype: torch.dtype, limit: int | None) -> None:
        self.device, self.dtype = device, dtype
        self.lock = threading.RLock()
        empty = torch.empty(0, config.num_key_value_heads, PAGE_SIZE, config.head_dim, device=device, dtype=dtype)
        self._layers = [Pages(empty, empty)] * config.num_hidden_layers
        self._page_bytes = 2 * len(self._layers) * empty.shape[1:].numel() * dtype.itemsize
        self._most_pages = math.inf if limit is None else limit // self._page_bytes
        self._users: list[int] = []
        self._free: list[int] = []

    @property
    def pages_in_use(self) -> int:
        return len(self._users) - len(self._free)

    def fits(self, lengths: Sequence[int]) -> bool:
        """Whether sequences of these lengths could be held together, were the pool otherwise empty."""
        return sum(math.ceil(length / PAGE_SIZE) for length in lengths) <= self._most_pages

    def require_room(self, tokens: int) -> None:
        if not self.fits([tokens]):
            size = format_size(math.ceil(tokens / PAGE_SIZE) * self._page_bytes)
            raise CacheFullError(
                f"keys and values for {tokens:,} tokens need {size}, which is over cache_memory; "
                "raise it, use a 16-bit cache_dtype, or drop caches and streams that are no longer needed"
            )

    def reserve(self, histories: Sequence[History], counts: Sequence[int]) -> Stored:
        """Make room for `counts` more tokens in each history, and describe where everything is."""
        slots, lengths = [], []
        for history, count in zip(histories, counts, strict=True):
            pages, length = history.pages, history.length + count
            last = history.length // PAGE_SIZE
            if history.length % PAGE_SIZE and self._users[pages[last]] > 1:
                pages[last] = self._private_copy(pages[last])
            pages += self._take(math.ceil(length / PAGE_SIZE) - len(pages))
            slots += [pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in range(history.length, length)]
            lengths.append(length)
        widest = max(len(history.pages) for history in histories)
        rows = [history.pages + [0] * (widest - len(history.pages)) for history in histories]
        table, lengths_, slots_ = (
            torch.tensor(x, dtype=torch.int32, device=self.device) for x in (rows, lengths, slots)
        )
        return Stored(self._layers, PageTable(table, lengths_), slots_)

    def fork(self, history: History) -> History:
        with self.lock:
            pages = history.pages[: math.ceil(history.length / PAGE_SIZE)]
            for page in pages:
                self._users[page] += 1
            return History(pages, history.length, history.cursor)

    def release(self, histories: Sequence[History]) -> None:
        with self.lock:
            for history in histories:
                while history.pages:
                    self._leave(history.pages.pop())

    def _leave(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            self._free.append(page)

    def _private_copy(self, shared: int) -> int:
        (page,) = self._take(1)
        for layer in self._layers:
            layer.keys[page], layer.values[page] = layer.keys[shared], layer.values[shared]
        self._leave(shared)
        return page

    def _take(self, count: int) -> list[int]:
        if count > len(self._free):
            self._grow(self.pages_in_use + count)
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._users[page] = 1
        return pages

    @torch.inference_mode(False)  # Or a pool that grew under inference mode could not be written outside it.
    def _grow(self, needed: int) -> None:
        self.require_room(needed * PAGE_SIZE)
        old = len(self._users)
        size = int(min(self._most_pages, max(needed, 2 * old)))
        for index, layer in enumerate(self._layers):  # A layer at a time, so both sizes are never held in full.
            keys, values = (layer.keys.new_empty(size, *layer.keys.shape[1:]) for _ in range(2))
            keys[:old], values[:old] = layer.keys[:old], layer.values[:old]
            self._layers[index] = Pages(keys, values)
        self._users += [0] * (size - old)
        self._free[:0] = reversed(range(old, size))
