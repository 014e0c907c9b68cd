"""Run one C function on `torch.get_num_threads()` threads at once.

The threads are PyTorch's own OpenMP team, entered directly. A second pool would fight it for the cores, and numba's
pools reset PyTorch's thread count, abort on concurrent calls or hang after a fork.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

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
def _python_pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, thread_name_prefix="zoo")


def run(function: Any, argument: Any, *, alone: bool) -> None:
    """Call the ctypes `function(argument)` on every thread, or `alone` on this one, and wait for all."""
    count = torch.get_num_threads()
    if alone or count == 1 or _forked:  # A forked child has none of its parent's threads, and would wait for them.
        function(argument)
    elif enter := _openmp_team():
        enter(function, argument, count, 0)
    else:  # Builds of PyTorch without GNU OpenMP's entry points. ctypes releases the GIL.
        others = [_python_pool(count - 1).submit(function, argument) for _ in range(count - 1)]
        try:
            function(argument)
        finally:
            for other in others:
                other.result()
