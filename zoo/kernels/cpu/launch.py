"""Compile a CPU kernel on first use, and run its programs on PyTorch's threads.

A kernel is written like a Triton one: a function of a program index, pointers and integers, launched as
`function[programs](*arguments)`. A tensor arrives as a pointer to its first element, `None` as a null pointer, and a
float as its bits (see `real`). Adjacent programs mostly run on one thread, and in order.
"""

import hashlib
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import models, register_model
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.cpu import machine_code, simd
from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.recording import recording
from zoo.kernels.cpu.team import MAX_ARGUMENTS, WAITS, Series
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
_Kind = torch.dtype | Format | type | None  # of a kernel's argument; None for a number
_FLOAT, _BITS = struct.Struct("f"), struct.Struct("i")


class Codes(NamedTuple):
    """An argument of a kernel: the values of a quantised weight. It arrives as a `CodePointer`."""

    values: Tensor
    format: Format


class Absent(NamedTuple):
    """An argument of a kernel: a null pointer to this dtype, so that one compiled kernel serves with and without it."""

    dtype: torch.dtype


class Doubles(NamedTuple):
    """An argument of a kernel: fp64 numbers, if any, that it reads one by one. No vector holds them."""

    values: Tensor | None


def indices(tensor: Tensor | None) -> Tensor | Absent:
    """For an optional argument of int64."""
    return Absent(torch.int64) if tensor is None else tensor


class CodePointer(types.CPointer):
    """The numba type of a pointer that knows the format of the values that it points at."""

    def __init__(self, format: Format) -> None:
        self.format = format
        super().__init__(_ELEMENTS[format.value_dtype])
        # The name goes into the key of the cache on disk, which must change with the format's decoder.
        source = (
            Path(format.cpu_decoder.__code__.co_filename).read_bytes()
            + repr(format.packing or format.integer_packing).encode()
        )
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


class Launch(NamedTuple):
    words: list[int]  # as `team.py` reads them
    arguments: object  # keeps alive what the words point at


class kernel:
    """Decorates the function that one program runs. It is compiled once per combination of dtypes and formats."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._addresses: dict[tuple[_Kind, ...], int] = {}

    def __getitem__(self, programs: int) -> Callable[..., None]:
        return lambda *arguments: run(self.prepare(programs, *arguments))

    def prepare(self, programs: int, *arguments: Tensor | Codes | Absent | Doubles | float | None) -> Launch:
        """A launch for `run`."""
        words: list[int] = []
        kinds: list[_Kind] = []
        for argument in arguments:
            kind: _Kind
            if isinstance(argument, int):
                word, kind = argument, None
            elif argument is None:
                word, kind = 0, torch.float32
            elif isinstance(argument, Absent):
                word, kind = 0, argument.dtype
            elif isinstance(argument, Doubles):
                word, kind = 0 if argument.values is None else argument.values.data_ptr(), Doubles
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
            assert len(key) <= MAX_ARGUMENTS, f"a launch has room for {MAX_ARGUMENTS} arguments"
            self._addresses[key] = machine_code.address_of(self._function, [types.int64, *map(_numba_type, key)])
        return Launch([programs, True, self._addresses[key], *words], arguments)


def run(*launches: Launch) -> None:
    """Run launches that do not depend on each other, with no barrier between them."""
    words = [launch.words for launch in launches]
    for early in words[:-1]:
        early[WAITS] = False
    Series(*words)()
    if tape := recording.tape:
        if not (tape.steps and isinstance(tape.steps[-1], Series)):
            tape.steps.append(Series())
        tape.steps[-1].launches += words
        tape.kept.append(launches)


def _numba_type(kind: _Kind) -> types.Type:
    if kind is None:
        return types.int64
    if isinstance(kind, Format):
        return CodePointer(kind)
    if isinstance(kind, type):
        return types.CPointer(types.float64)
    if kind not in _ELEMENTS:
        raise KernelError(f'the cpu kernels do not take {kind} tensors; use kernels="reference"')
    return types.CPointer(_ELEMENTS[kind])


def fp32(x: Tensor) -> Tensor:
    """`x` in fp32, for arguments whose other formats do not deserve a compiled kernel each."""
    if x.dtype == torch.float32:
        return x
    if x.dtype == torch.float64:
        raise KernelError(f'the cpu kernels do not take {x.dtype} tensors; use kernels="reference"')
    return x.float()


def in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which takes microseconds even when it has nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def fp32_or_bfloat16(x: Tensor) -> Tensor:
    """For the activations of kernels that are compiled for both, since converting would be a share of their time."""
    return x if x.dtype == torch.bfloat16 else fp32(x)
