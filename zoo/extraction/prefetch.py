"""Prepare items on other threads, a bounded amount ahead of their use."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_AHEAD = 1024


def prefetch(
    prepare: Callable[[Item], Result], items: Iterable[Item], size: Callable[[Result], int], room: int, workers: int
) -> Generator[Result, None, None]:
    """`map(prepare, items)`. No item is begun while the results that wait add up to `room`, unless it is needed now."""
    changed, futures = threading.Condition(), deque[Future[Result | None]]()
    waiting, needed, closed = 0, 0, False

    def work(index: int, item: Item) -> Result | None:
        nonlocal waiting
        with changed:
            changed.wait_for(lambda: closed or waiting < room or index == needed)
        if closed:
            return None
        result = prepare(item)
        with changed:
            waiting += size(result)
        return result

    def take() -> Result:
        nonlocal waiting, needed
        result = futures.popleft().result()
        assert result is not None
        with changed:
            waiting, needed = waiting - size(result), needed + 1
            changed.notify_all()
        return result

    with ThreadPoolExecutor(workers, thread_name_prefix="zoo-decode") as pool:
        try:
            for index, item in enumerate(items):
                futures.append(pool.submit(work, index, item))
                if len(futures) > _MOST_AHEAD:
                    yield take()
            while futures:
                yield take()
        finally:
            with changed:
                closed = True
                changed.notify_all()
