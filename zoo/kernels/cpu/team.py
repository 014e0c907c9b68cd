"""How a team of threads works through launches, one after the other, with no Python between them.

Each thread begins with its own range of a launch's programs, so it reads weights in one long stream, and no counter is
fought over. It then helps with the others' ranges, which evens out uneven programs and threads.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from llvmlite import ir
from numba import types

from zoo.kernels.cpu import machine_code, threads
from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.simd import Pointer, at, inline

MAX_ARGUMENTS = 30
# A launch is these words, and then the kernel's arguments.
_PROGRAMS, _ADDRESS, _LAUNCH_WORDS = 0, 1, 2 + MAX_ARGUMENTS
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
def _empty_range(launch: Pointer, claimed: Pointer, owner: int, team: int) -> int:
    """Run what is left of one thread's range. Returns how many programs that was."""
    first, end = (launch[_PROGRAMS] * owner + team - 1) // team, (launch[_PROGRAMS] * (owner + 1) + team - 1) // team
    count = 0
    while first + _read(claimed) < end:
        program = first + _add(claimed, 1)
        if program < end:
            _run(launch, program)
            count += 1
    return count


def _work_through(series: Pointer) -> None:
    team, row_words, thread = series[_THREADS], series[_ROW_WORDS], _add(at(series, _ARRIVED), 1)
    counters = at(series, _HEADER_WORDS + series[_LAUNCHES] * _LAUNCH_WORDS)
    for index in range(series[_LAUNCHES]):
        launch, done = at(series, _HEADER_WORDS + index * _LAUNCH_WORDS), at(counters, team * row_words + index)
        turn = 0
        while _read(done) < launch[_PROGRAMS]:
            if turn < team:
                owner = (thread + turn) % team
                count = _empty_range(launch, at(counters, owner * row_words + index), owner, team)
                if count:
                    _add(done, count)
            elif turn > _SPINS and series[_YIELD]:
                _call(series[_YIELD])
            turn += 1


@functools.cache
def _entry_point() -> Any:
    address = machine_code.address_of(_work_through, [types.CPointer(types.int64)])
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


class Series:
    """Launches that run in one parallel region. Each is its number of programs, its kernel's address and its arguments."""

    def __init__(self, *launches: Sequence[int]) -> None:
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
            words = (ctypes.c_int64 * length)(count, team, row_words, threads.yield_address())
            for start, launch in zip(range(_HEADER_WORDS, first_counter, _LAUNCH_WORDS), self.launches, strict=True):
                words[start : start + len(launch)] = launch
            self._words, self._size = words, (count, team)
        threads.run(_entry_point(), self._words, alone=alone)
