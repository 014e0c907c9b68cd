"""Ctrl-C at a chosen place. Python raises it on entering a function and on returning from one written in C."""

import sys
import threading


def _watched(work, watch):
    def profile(frame, event, function):
        # Newer Pythons report this return, but only 3.14 can be interrupted there, and no code can guard against that.
        if event == "c_return" and function.__name__ == "__enter__":
            return
        if event in ("call", "c_return") and frame.f_code is not _watched.__code__:
            watch((frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti))

    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)


def places(work, *files):
    """Each place, with its caller, that `work` passes in the files whose paths hold one of these names."""
    passed = {}
    _watched(work, passed.setdefault)
    return [place for place in passed if any(name in place[0].co_filename for name in files)]


def interrupted(work, place):
    """Whether `work` came by the place, and ended with the interrupt."""

    def watch(here):
        if here == place:
            raise KeyboardInterrupt

    try:
        _watched(work, watch)
    except KeyboardInterrupt:
        return True
    return False


def in_time(work, seconds=30):
    """The result of `work` on another thread, which would wait for ever for a lock that was left held."""
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(seconds)
    assert results, "it hangs" if thread.is_alive() else "it raised"
    return results[0]
