import threading

from tests.interrupts import in_time
from zoo.server.worker import Worker


def test_it_stops_when_told_to_just_as_it_wakes(text_model, monkeypatch):
    worker, woken, told = Worker(text_model._engine.scheduler), threading.Event(), threading.Event()
    wake, clear = worker._work.set, worker._work.clear
    monkeypatch.setattr(worker._work, "clear", lambda: (woken.set(), told.wait(30), clear()))
    monkeypatch.setattr(worker._work, "set", lambda: (wake(), told.set()))
    worker.start()
    wake()
    assert woken.wait(30)
    in_time(worker.stop)
    assert not worker.alive
