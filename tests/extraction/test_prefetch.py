import contextlib
import random
import threading
import time
from functools import partial

import pytest

from tests.interrupts import in_time, interrupted, places
from zoo.extraction.prefetch import prefetch


def test_results_keep_their_order_and_stay_within_the_room():
    rng, begun = random.Random(0), []

    def prepare(item):
        begun.append(item)
        time.sleep(rng.random() / 2000)
        return item

    for expected, item in zip(
        range(1500), prefetch(prepare, range(1500), lambda _: 10, size_limit=50, workers=3), strict=True
    ):
        assert item == expected
        assert len(begun) <= item + 1 + 5 + 3


def test_items_are_prepared_while_the_consumer_works_and_not_once_it_has_left():
    begun, third = [], threading.Event()

    def prepare(item):
        begun.append(item)
        if item == 2:
            third.set()
        return item

    results = prefetch(prepare, range(100), lambda _: 1, size_limit=2, workers=1)
    next(results)
    assert third.wait(30)
    results.close()
    assert begun == [0, 1, 2]


def test_an_error_is_raised_in_its_turn():
    results = prefetch(lambda item: 6 // item, [1, 2, 0, 3], lambda _: 1, size_limit=9, workers=4)
    assert [next(results), next(results)] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def consume():
    with contextlib.closing(prefetch(str, range(9), len, size_limit=2, workers=2)) as results:
        assert "".join(results) == "012345678"


def test_wherever_an_interrupt_comes_the_workers_end():
    before = set(threading.enumerate())
    assert sum(in_time(partial(interrupted, consume, own)) for own in places(consume, "zoo/extraction")) > 5
    for thread in set(threading.enumerate()) - before:
        in_time(thread.join)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_interrupt_inside_the_standard_librarys_locks_does_not_hang_the_consumer():
    def attempt(place):
        with contextlib.suppress(RuntimeError):  # `Thread.start` may release a lock twice.
            return interrupted(consume, place)
        return True

    assert sum(in_time(partial(attempt, own)) for own in places(consume, "threading.py", "concurrent/futures")) > 5
