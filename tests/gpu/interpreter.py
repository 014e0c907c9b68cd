"""Importing this halves the time that Triton's interpreter takes, by leaving out two things that change no result."""

import dataclasses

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
