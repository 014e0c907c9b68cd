import threading

from tests.interrupts import in_time


def test_it_stops_when_told_to_just_as_it_wakes(text_model, monkeypatch):
    driver, woken, told = text_model._driver, threading.Event(), threading.Event()
    wake, clear = driver._has_work.set, driver._has_work.clear
    monkeypatch.setattr(driver._has_work, "clear", lambda: (woken.set(), told.wait(30), clear()))
    monkeypatch.setattr(driver._has_work, "set", lambda: (wake(), told.set()))
    driver.start_thread()
    wake()
    assert woken.wait(30)
    in_time(driver.stop_thread)
    assert not driver.thread_is_alive
