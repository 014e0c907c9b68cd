"""Compile a CPU kernel on first use, and run its programs on PyTorch's threads.

A kernel is written like a Triton one: a function of a program index, pointers and integers, launched as
`function[programs](*arguments)`. A tensor arrives as a pointer to its first element, `None` as a null pointer, and a
float as its bits (see `real`). Threads claim programs from one counter, so uneven programs balance themselves.
"""

import ctypes
import functools
import hashlib
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from zoo.errors import KernelError
from zoo.kernels.cpu import machine_code, simd, threads
from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.tape import recording
from zoo.kernels.format import Format

_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: simd.type_of_bfloat16,
    torch.float16: simd.type_of_float16,
    torch.float8_e4m3fn: simd.type_of_float8,
    torch.int8: types.int8,
    torch.uint8: types.uint8,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_Kind = torch.dtype | Format | None  # of a kernel's argument; None for a number
_MAX_ARGUMENTS = 28
# One launch: next program, number of programs, the kernel's address, its arguments, and the programs that are done.
_WORDS, _DONE = 4 + _MAX_ARGUMENTS, 3 + _MAX_ARGUMENTS
_Launch = ctypes.c_int64 * _WORDS
_SPINS = 20_000  # Some microseconds. After them a waiting thread offers its core, in case there are too few.
_FLOAT, _BITS = struct.Struct("f"), struct.Struct("i")


class Codes(NamedTuple):
    """An argument of a kernel: the values of a quantised weight. It arrives as a `CodePointer`."""

    values: torch.Tensor
    format: Format


class CodePointer(types.CPointer):
    """The numba type of a pointer that knows the format of the values that it points at."""

    def __init__(self, format: Format) -> None:
        self.format = format
        super().__init__(_ELEMENTS[format.value_dtype])
        # The name goes into the key of the cache on disk, which must change with the format's decoder.
        source = Path(format.cpu_decoder.__code__.co_filename).read_bytes() + repr(format.packing).encode()
        self.name = f"{format.name}_{hashlib.sha256(source).hexdigest()[:12]}*"

    @property
    def key(self) -> Any:
        return self.format


register_model(CodePointer)(models.PointerModel)


@intrinsic
def real(bits: Any) -> Any:
    """The float that a launch passed as `bits`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.trunc(args[0], ir.IntType(32)), ir.FloatType())

    return types.float32(types.int64), emit


@intrinsic
def _count(counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(counter), emit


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
        address, *words = (builder.load(builder.gep(args[0], [word(i)])) for i in range(2, 3 + _MAX_ARGUMENTS))
        kind = ir.FunctionType(ir.VoidType(), [word] * (1 + _MAX_ARGUMENTS))
        builder.call(builder.inttoptr(address, kind.as_pointer()), [args[1], *words])

    return types.void(launch, types.int64), emit


@simd.inline
def _work(launch: simd.Pointer) -> None:
    program = _count(launch)
    while program < launch[1]:
        _run(launch, program)
        _count(simd.at(launch, _DONE))
        program = _count(launch)


def _work_through(series: simd.Pointer) -> None:
    """The first row holds the number of launches, and the function that yields a core."""
    for index in range(1, 1 + series[0]):
        launch, spins = simd.at(series, index * _WORDS), 0
        _work(launch)
        while _read(simd.at(launch, _DONE)) < launch[1]:
            spins += 1
            if spins > _SPINS and series[1]:
                _call(series[1])


@functools.cache
def _callable(function: Callable[..., None]) -> Any:
    """A function of one pointer to 64-bit words, as ctypes calls it."""
    address = machine_code.address_of(function, [types.CPointer(types.int64)])
    return ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))(address)


class _Series:
    """Launches that follow each other on a tape. They replay in one parallel region, with no Python between them."""

    def __init__(self) -> None:
        self.launches: list[Any] = []

    @functools.cached_property
    def _table(self) -> Any:
        return np.array([_Launch(len(self.launches), threads.yield_address()), *self.launches], np.int64)

    def __call__(self) -> None:
        self._table[1:, 0] = self._table[1:, _DONE] = 0
        threads.run(_callable(_work_through), _Launch.from_buffer(self._table), alone=False)


class kernel:
    """Decorates the function that one program runs. It is compiled once per combination of dtypes and formats."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._addresses: dict[tuple[_Kind, ...], int] = {}

    def __getitem__(self, programs: int) -> Callable[..., None]:
        return functools.partial(self._launch, programs)

    def _launch(self, programs: int, *arguments: torch.Tensor | Codes | float | None) -> None:
        words: list[int] = []
        kinds: list[_Kind] = []
        for argument in arguments:
            kind: _Kind
            if isinstance(argument, int):
                word, kind = argument, None
            elif argument is None:
                word, kind = 0, torch.float32
            elif isinstance(argument, float):
                word, kind = _BITS.unpack(_FLOAT.pack(argument))[0], None
            else:
                tensor, kind = argument if isinstance(argument, Codes) else (argument, argument.dtype)
                word = tensor.data_ptr()
                if not word and tensor.numel():
                    raise KernelError("a tensor has no memory behind it; was its storage freed or offloaded?")
            words.append(word)
            kinds.append(kind)
        key = tuple(kinds)
        if key not in self._addresses:
            self._addresses[key] = machine_code.address_of(self._function, [types.int64, *map(_numba_type, key)])
        launch = _Launch(0, programs, self._addresses[key], *words)
        threads.run(_callable(_work), launch, alone=programs <= 1)
        if tape := recording.tape:
            if not (tape.steps and isinstance(tape.steps[-1], _Series)):
                tape.steps.append(_Series())
            tape.steps[-1].launches.append(launch)  # type: ignore[attr-defined]
            tape.kept.append(arguments)


def _numba_type(kind: _Kind) -> types.Type:
    if kind is None:
        return types.int64
    if isinstance(kind, Format):
        return CodePointer(kind)
    if kind not in _ELEMENTS:
        raise KernelError(f'the cpu kernels do not take {kind} tensors; use kernels="reference"')
    return types.CPointer(_ELEMENTS[kind])


def fp32(x: torch.Tensor) -> torch.Tensor:
    """`x` in fp32, for arguments whose other formats do not deserve a compiled kernel each."""
    if x.dtype == torch.float32:
        return x
    if x.dtype == torch.float64:
        raise KernelError(f'the cpu kernels do not take {x.dtype} tensors; use kernels="reference"')
    return x.float()


def from_fp32(result: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`result.to(dtype)`, which takes microseconds even when it has nothing to do."""
    return result if dtype == torch.float32 else result.to(dtype)
