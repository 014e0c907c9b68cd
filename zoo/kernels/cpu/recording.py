"""The tape that this thread is recording, if any, as launches and ops see it. `tape.py` makes and replays tapes."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

P = ParamSpec("P")
R = TypeVar("R")


class _Recording(threading.local):
    tape: Any = None


recording = _Recording()


def is_recording() -> bool:
    return not torch.compiler.is_compiling() and recording.tape is not None


def temporary(like: Tensor, *shape: int) -> Tensor:
    """Memory that an op is done with when it returns. A tape keeps all that it uses, so it has one of each shape."""
    if (tape := recording.tape) is None:
        return like.new_empty(shape)
    if (key := (like.dtype, shape)) not in tape.temporaries:
        tape.temporaries[key] = like.new_empty(shape)
    return tape.temporaries[key]


def tensors_in(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def refill(results: list[Tensor], compute: Callable[[], Any]) -> None:
    for old, new in zip(results, tensors_in(compute()), strict=True):
        old.copy_(new)


def on_host(function: Callable[P, R]) -> Callable[P, R]:
    """For a function whose Python depends on the values in its tensors: a replay calls it again."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        tape, recording.tape = recording.tape, None
        try:
            result = function(*args, **kwargs)
        finally:
            recording.tape = tape
        if tape is not None:
            tape.steps.append(
                functools.partial(refill, tensors_in(result), functools.partial(function, *args, **kwargs))
            )
        return result

    return call
