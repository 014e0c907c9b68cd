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
    """`GOMP_parallel` from the OpenMP runtime that PyTorch links, or None if it has no such entry point."""
    gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if gomp_parallel is not None:
        gomp_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        gomp_parallel.restype = None
    return gomp_parallel


@functools.cache
def yield_address() -> int:
    """The address of C's `sched_yield`, or 0 on a system that is not POSIX."""
    return (ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0) if os.name == "posix" else 0


@functools.cache
def _python_team(size: int) -> SimpleQueue[_Call]:
    """Start `size` worker threads, and return the queue that they serve.

    A `ThreadPoolExecutor` would not do: Ctrl-C can leave a future's lock held, which blocks its worker for good.
    """
    calls = SimpleQueue[_Call]()

    def serve() -> None:
        for function, argument, running in iter(calls.get, None):
            function(argument)
            running.release()

    for _ in range(size):
        threading.Thread(target=serve, name="zoo", daemon=True).start()
    return calls


def run(function: Any, argument: Any, *, alone: bool) -> None:
    """Call the ctypes `function(argument)` on every thread and wait for all, or if `alone` only on this one."""
    count = torch.get_num_threads()
    if alone or count == 1 or _forked:  # A forked child has none of its parent's threads, and would wait for them.
        function(argument)
    elif gomp_parallel := _openmp_team():
        gomp_parallel(function, argument, count, 0)
    else:  # Builds of PyTorch without GNU OpenMP's entry points. ctypes releases the GIL.
        _run_on_python_team(function, argument, count - 1)


def _run_on_python_team(function: Any, argument: Any, workers: int) -> None:
    calls = _python_team(workers)
    pending: list[Any] = []
    try:
        for _ in range(workers):
            running = threading.Lock()
            running.acquire()
            # Not `append`: Python can raise KeyboardInterrupt after any call, and one raised before `put` would leave
            # a lock in the list that no worker releases.
            pending += [running]
            calls.put((function, argument, running))
        function(argument)
        _wait_for(pending)
    except BaseException:  # The workers hold raw pointers, so they must finish before the caller frees its tensors.
        _wait_for(pending)
        raise


def _wait_for(locks: list[Any]) -> None:
    for lock in locks:
        with lock:
            pass
