"""Prepare items on other threads, a bounded amount ahead of their use.

The consumer may get Ctrl-C or SIGTERM at any moment, so it uses only `SimpleQueue`, which is written in C. Futures and
conditions take their locks in Python, and an interrupt there leaves the workers waiting for ever.
"""

import sys
import threading
from collections.abc import Callable, Generator, Sequence
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_AHEAD = 1024


def prefetch(
    prepare: Callable[[Item], Result],
    items: Sequence[Item],
    size: Callable[[Result], int],
    size_limit: int,
    workers: int,
) -> Generator[Result, None, None]:
    """Yields `map(prepare, items)`. No item starts while the waiting results' sizes reach `size_limit` (at least 1)."""
    done = SimpleQueue[tuple[int, Result | BaseException]]()  # by index, in any order
    changes = SimpleQueue[tuple[int, int]]()  # amounts to add to `consumed` and `waiting_size`, under the lock
    claim_lock = threading.Lock()
    threads = []
    started = consumed = waiting_size = 0
    closed = False

    def claim_next() -> int | None:
        nonlocal started, consumed, waiting_size
        with claim_lock:
            while not closed and started < len(items):
                if changes.empty() and waiting_size < size_limit and started - consumed < _MAX_AHEAD:
                    started += 1
                    return started - 1
                count, amount = changes.get()
                consumed, waiting_size = consumed + count, waiting_size + amount
        return None

    def prepare_one(index: int) -> Result | BaseException:
        try:
            changes.put((0, size(result := prepare(items[index]))))
        except BaseException as error:
            return error
        return result

    def worker_loop() -> None:
        for index in iter(claim_next, None):
            done.put((index, prepare_one(index)))

    try:
        for _ in range(min(workers, len(items))):
            thread = threading.Thread(target=worker_loop, name="zoo-prefetch", daemon=True)
            thread.start()
            threads.append(thread)
        arrived: dict[int, Result | BaseException] = {}
        for index in range(len(items)):
            while index not in arrived:
                arrived.update([done.get()])
            if isinstance(result := arrived.pop(index), BaseException):
                raise result
            changes.put((1, -size(result)))
            yield result
    finally:
        closed = True
        changes.put((0, 0))
        if not sys.is_finalizing():
            for thread in threads:
                thread.join()
