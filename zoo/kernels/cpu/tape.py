"""The CPU's counterpart of a CUDA graph: record what a function does to memory, then do it again without the function.

Python takes a third as long over a decode step of a small model as its kernels do. A tape lists the launches and
PyTorch's own operations, and keeps their tensors alive. As with a graph, new inputs are written into the old ones, and
whatever Python decided from their values stays as it was, except inside a function marked `on_host`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from zoo.kernels.cpu.recording import recording, refill, tensors_in
from zoo.kernels.library import IMPLEMENTATIONS

R = TypeVar("R")


class Tape:
    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []
        self.kept: list[object] = []  # what the steps know only by address
        self.temporaries: dict[object, Tensor] = {}

    def record(self, function: Callable[[], R]) -> R:
        """Run `function`. Each replay renews the tensors that it returned."""
        with self.listening():
            return function()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        recording.tape = self
        try:
            with torch.inference_mode(), _Listener():
                yield
        finally:
            recording.tape = None

    def replay(self) -> None:
        is_all_launches = len(self.steps) == 1 and hasattr(self.steps[0], "launches")
        with contextlib.nullcontext() if is_all_launches else torch.inference_mode():
            for step in self.steps:
                step()


class _Listener(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operation would import PyTorch's compiler: a second, and 120 MB.

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation in IMPLEMENTATIONS:  # A tape holds the launches within zoo's ops, so a replay needs no dispatcher.
            with self:
                return IMPLEMENTATIONS[operation](*args)
        compute = functools.partial(operation, *args, **kwargs or {})
        result, tape = compute(), recording.tape
        if tape is None or "empty" in operation.__name__:
            return result
        if _record_as_kernel(operation, args, result):
            return result
        if operation._schema.is_mutable:
            tape.steps.append(compute)
        elif not (operation.is_view and all(_aliases(tensor, args[0]) for tensor in tensors_in(result))):
            tape.steps.append(functools.partial(refill, tensors_in(result), compute))
        return result


def _record_as_kernel(operation: Any, args: Any, result: Any) -> bool:
    """Copies, casts and reorderings of floats become launches, so that those around them stay in one series."""
    from zoo.kernels.cpu.glue import convert, gather_columns

    if operation is torch.ops.aten.gather.default:
        return gather_columns(args[0], args[1], args[2], result)
    if operation is torch.ops.aten.copy_.default:
        return convert(args[1], result)
    is_cast = operation in (torch.ops.aten.to.dtype, torch.ops.aten._to_copy.default)
    return is_cast and not _aliases(result, args[0]) and convert(args[0], result)


def _aliases(view: Tensor, base: Tensor) -> bool:
    """`reshape`, `to` and their like are declared as views, and sometimes copy."""
    return view.untyped_storage().data_ptr() == base.untyped_storage().data_ptr()
