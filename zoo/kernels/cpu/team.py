"""How a team of threads works through launches, one after the other, with no Python between them.

Each thread begins with its own range of a launch's programs, so it reads weights in one long stream, and no counter is
fought over. It then helps with the others' ranges, which evens out uneven programs and threads.
"""

import ctypes
import functools
from typing import Any

import torch
from llvmlite import ir
from numba import types

from zoo.kernels.cpu import machine_code, threads
from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.simd import Pointer, at, inline

MAX_ARGUMENTS = 29
# A launch is these words, and then the kernel's arguments. WAITS says whether the next one waits for all up to it.
_PROGRAMS, WAITS, _ADDRESS, _LAUNCH_WORDS = 0, 1, 2, 3 + MAX_ARGUMENTS
# A series is these words, its launches, and then a row of counters for each thread, with one for each launch: the
# programs that were claimed from its range. A last row counts those that are done.
_LAUNCHES, _THREADS, _ROW_WORDS, _YIELD, _ARRIVED, _HEADER_WORDS = 0, 1, 2, 3, 4, 8
_LINE_WORDS = 8  # Rows do not share a line of the cache.
_SPINS = 20_000  # Some microseconds. After them a waiting thread offers its core, in case there are too few.


@intrinsic
def _add(counter: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", *args, "acq_rel")

    return types.int64(counter, types.int64), emit


@intrinsic
def _read(counter: Any) -> Any:
    return types.int64(counter), lambda context, builder, signature, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def _call(address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), []).as_pointer()), [])

    return types.void(types.int64), emit


@intrinsic
def _run(launch: Any, program: Any) -> Any:
    # Every argument is one 64-bit word and C callees ignore surplus ones, so this call fits every kernel.
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = ir.IntType(64)
        address, *words = (builder.load(builder.gep(args[0], [word(i)])) for i in range(_ADDRESS, _LAUNCH_WORDS))
        kind = ir.FunctionType(ir.VoidType(), [word] * (1 + MAX_ARGUMENTS))
        builder.call(builder.inttoptr(address, kind.as_pointer()), [args[1], *words])

    return types.void(launch, types.int64), emit


@inline
def _launch(series: Pointer, index: int) -> Pointer:
    return at(series, _HEADER_WORDS + index * _LAUNCH_WORDS)


@inline
def _counter(series: Pointer, row: int, index: int) -> Pointer:
    return at(_launch(series, series[_LAUNCHES]), row * series[_ROW_WORDS] + index)


@inline
def _empty_range(series: Pointer, index: int, owner: int) -> None:
    """Run what is left of one thread's range of a launch."""
    launch, team, claimed = _launch(series, index), series[_THREADS], _counter(series, owner, index)
    first, end = (launch[_PROGRAMS] * owner + team - 1) // team, (launch[_PROGRAMS] * (owner + 1) + team - 1) // team
    count = 0
    while first + _read(claimed) < end:
        program = first + _add(claimed, 1)
        if program < end:
            _run(launch, program)
            count += 1
    if count:
        _add(_counter(series, team, index), count)


def _work_through(series: Pointer) -> None:
    team, thread, unfinished = series[_THREADS], _add(at(series, _ARRIVED), 1), 0
    for index in range(series[_LAUNCHES]):
        _empty_range(series, index, thread % team)
        while unfinished <= index and _launch(series, index)[WAITS]:
            turn = 1
            while _read(_counter(series, team, unfinished)) < _launch(series, unfinished)[_PROGRAMS]:
                if turn < team:
                    _empty_range(series, unfinished, (thread + turn) % team)
                elif turn > _SPINS and series[_YIELD]:
                    _call(series[_YIELD])
                turn += 1
            unfinished += 1


@functools.cache
def _entry_point() -> Any:
    address = machine_code.address_of(_work_through, [types.CPointer(types.int64)])
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


class Series:
    """Launches that run in one parallel region."""

    def __init__(self, *launches: list[int]) -> None:
        self.launches = list(launches)
        self._size, self._words = (0, 0), (ctypes.c_int64 * 0)()

    def __call__(self) -> None:
        alone = len(self.launches) == 1 and self.launches[0][_PROGRAMS] <= 1
        count, team = len(self.launches), 1 if alone else torch.get_num_threads()
        row_words, first_counter = count + _LINE_WORDS, _HEADER_WORDS + count * _LAUNCH_WORDS
        if self._size == (count, team):
            self._words[_ARRIVED] = 0
            ctypes.memset(ctypes.byref(self._words, 8 * first_counter), 0, 8 * (team + 1) * row_words)
        else:
            # Lengths are rounded up, because ctypes makes and keeps a class for each.
            length = 1 << (first_counter + (team + 1) * row_words).bit_length()
            words: Any = (ctypes.c_int64 * length)(count, team, row_words, threads.yield_address())
            for start, launch in zip(range(_HEADER_WORDS, first_counter, _LAUNCH_WORDS), self.launches, strict=True):
                words[start : start + len(launch)] = launch
            self._words, self._size = words, (count, team)
        threads.run(_entry_point(), self._words, alone=alone)
