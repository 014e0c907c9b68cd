"""Importing this speeds up Triton's interpreter several times, by leaving out work that changes no result."""

import dataclasses

import triton
import triton.language as tl
from triton.runtime import interpreter

# It works out whether each integer operation overflowed, for an assertion that is only made in debug mode.
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

# It swaps its own functions into `triton.language` for each launch, and then again at every call within the launch.
_swapped, _launch, _call = set(), interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__


def launch(self, *args, **kwargs):
    _swapped.clear()
    return _launch(self, *args, **kwargs)


def call(self, *args, **kwargs):
    if self.fn.__module__ in _swapped:
        return self.rewrite()(*args, **kwargs)
    _swapped.add(self.fn.__module__)
    return _call(self, *args, **kwargs)


interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch, call

# It describes the type and the shape of every intermediate value from scratch, and a kernel has only a few of them.
_known, _block, _tensor, _numpy_dtype = {}, tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype


def block(self, element_ty, shape):
    key = element_ty.name, *map(int, shape.values if isinstance(shape, tl.tuple) else shape)
    if key not in _known:
        _block(self, element_ty, shape)
        _known[key] = dict(vars(self))
    vars(self).update(_known[key])


def tensor(self, handle, type):
    if (key := ("tensor", type.name)) not in _known:
        _tensor(self, None, type)
        _known[key] = dict(vars(self))
    vars(self).update(_known[key], handle=handle)


def numpy_dtype(dtype):
    if (key := ("numpy", dtype.name)) not in _known:
        _known[key] = _numpy_dtype(dtype)
    return _known[key]


if triton.knobs.runtime.interpret:
    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, numpy_dtype
