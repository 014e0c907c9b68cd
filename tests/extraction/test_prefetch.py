import random
import threading
import time

from zoo.extraction.prefetch import prefetch


def test_results_keep_their_order_and_stay_within_the_room():
    rng, begun = random.Random(0), []

    def prepare(item):
        begun.append(item)
        time.sleep(rng.random() / 2000)
        return item

    for expected, item in zip(
        range(1500), prefetch(prepare, range(1500), lambda _: 10, room=50, workers=3), strict=True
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

    results = prefetch(prepare, range(100), lambda _: 1, room=2, workers=1)
    next(results)
    assert third.wait(30)
    results.close()
    assert begun == [0, 1, 2]
