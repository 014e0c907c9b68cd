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

_Call = tuple[Any, Any, SimpleQueue[None]]  # the function, its argument, and where to say that it has returned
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
        for function, argument, done in iter(calls.get, None):
            done.put(function(argument))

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
        calls, done, others = _python_team(count - 1), SimpleQueue[None](), 0
        try:
            while others < count - 1:
                others += 1
                calls.put((function, argument, done))
            function(argument)
        finally:
            for _ in range(others):
                done.get()
