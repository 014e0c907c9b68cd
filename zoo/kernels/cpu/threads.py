"""Run one C function on `torch.get_num_threads()` threads at once.

The threads are PyTorch's own OpenMP team, entered directly. A second pool would fight it for the cores, and numba's
pools reset PyTorch's thread count, abort on concurrent calls or hang after a fork.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch

_Call = tuple[Any, Any, Any]  # the function, its argument, and a lock that is held until it returns
_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _openmp_team() -> Callable[..., None] | None:
    enter = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if enter is not None:
        enter.argtypes, enter.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return enter


@functools.cache
def yield_address() -> int:
    """Of the C function by which a thread offers its core to others, or 0."""
    return (ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0) if os.name == "posix" else 0


@functools.cache
def _python_team(size: int) -> SimpleQueue[_Call]:
    """Not an executor: Ctrl-C can leave a future's lock held, and its thread lost."""
    calls = SimpleQueue[_Call]()

    def serve() -> None:
        for function, argument, running in iter(calls.get, None):
            function(argument)
            running.release()

    for _ in range(size):
        threading.Thread(target=serve, name="zoo", daemon=True).start()
    return calls


def run(function: Any, argument: Any, *, alone: bool) -> None:
    """Call the ctypes `function(argument)` on every thread, or `alone` on this one, and wait for all."""
    count = torch.get_num_threads()
    if alone or count == 1 or _forked:  # A forked child has none of its parent's threads, and would wait for them.
        function(argument)
    elif enter := _openmp_team():
        enter(function, argument, count, 0)
    else:  # Builds of PyTorch without GNU OpenMP's entry points. ctypes releases the GIL.
        _run_on_python_team(function, argument, count - 1)


def _run_on_python_team(function: Any, argument: Any, helpers: int) -> None:
    calls, sent = _python_team(helpers), list[Any]()
    try:
        for _ in range(helpers):
            (running := threading.Lock()).acquire()
            sent += [running]  # Not a call, after which an interrupt could come before `put`.
            calls.put((function, argument, running))
        function(argument)
        _wait_for(sent)
    except BaseException:  # The helpers have only addresses, so the caller's tensors must outlive them.
        _wait_for(sent)
        raise


def _wait_for(locks: list[Any]) -> None:
    for lock in locks:
        with lock:
            pass
