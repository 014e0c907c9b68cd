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

_MOST_AHEAD = 1024


def prefetch(
    prepare: Callable[[Item], Result], items: Sequence[Item], size: Callable[[Result], int], room: int, workers: int
) -> Generator[Result, None, None]:
    """`map(prepare, items)`. No item is begun while the results that wait add up to `room`, which is at least 1."""
    done = SimpleQueue[tuple[int, Result | BaseException]]()  # by index, in any order
    changes = SimpleQueue[tuple[int, int]]()  # to `taken` and `waiting`, which only the worker that is choosing touches
    choosing, threads = threading.Lock(), list[threading.Thread]()
    begun, taken, waiting, closed = 0, 0, 0, False

    def choose() -> int | None:
        nonlocal begun, taken, waiting
        with choosing:
            while not closed and begun < len(items):
                if changes.empty() and waiting < room and begun - taken < _MOST_AHEAD:
                    begun += 1
                    return begun - 1
                count, amount = changes.get()
                taken, waiting = taken + count, waiting + amount
        return None

    def work(index: int) -> Result | BaseException:
        try:
            changes.put((0, size(result := prepare(items[index]))))
        except BaseException as error:
            return error
        return result

    def serve() -> None:
        for index in iter(choose, None):
            done.put((index, work(index)))

    try:
        for _ in range(min(workers, len(items))):
            thread = threading.Thread(target=serve, name="zoo-prefetch", daemon=True)
            thread.start()
            threads.append(thread)
        early: dict[int, Result | BaseException] = {}
        for index in range(len(items)):
            while index not in early:
                early.update([done.get()])
            if isinstance(result := early.pop(index), BaseException):
                raise result
            changes.put((1, -size(result)))
            yield result
    finally:
        closed = True
        changes.put((0, 0))
        for thread in () if sys.is_finalizing() else threads:
            thread.join()
