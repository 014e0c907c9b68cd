"""One op, its three implementations, and the guard in front of them."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from zoo.errors import InputError, KernelError, suggestion
from zoo.kernels.contract import expect_no_gradient
from zoo.kernels.layout import ExpertWeights, Pages, PageTable, Segments, States
from zoo.kernels.quantized import Quantized

P = ParamSpec("P")
R = TypeVar("R")

BACKENDS = ("auto", "triton", "cpu", "reference")
_FILES = {"triton": "gpu", "cpu": "cpu", "reference": "reference"}


def resolve_backend(backend: str, device: torch.device) -> str:
    """The backend that `backend` means on `device`. Raises if it cannot run there."""
    if backend == "auto":
        backend = "cpu" if device.type == "cpu" else "triton"
    if backend == "cpu" and device.type != "cpu":
        raise KernelError(f'the cpu kernels cannot run on {device}; use kernels="auto"')
    if backend == "triton":
        if importlib.util.find_spec("triton") is None:
            raise KernelError('Triton is not installed; install it, or use kernels="reference"')
        from zoo.kernels.gpu import launch

        if not launch.launcher.serves(device):
            raise KernelError(
                f"the triton kernels need a GPU (or TRITON_INTERPRET=1 on a CPU), and the tensors are on {device}; "
                f'use kernels="{"cpu" if device.type == "cpu" else "reference"}"'
            )
    return backend


def _tensors(arguments: Iterable[Any]) -> list[Tensor]:
    found = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            found.append(argument)
        elif isinstance(argument, (tuple, list)):
            found += _tensors(argument)
        elif isinstance(argument, (Segments, Pages, PageTable, States, ExpertWeights, Quantized)):
            found += _tensors(vars(argument).values())
    return found


class Op(Generic[P, R]):
    """Calling an op runs the tuned kernel for its tensors' device. `op.using(backend)` chooses one."""

    def __init__(self, reference: Callable[P, R], check: Callable[..., None]) -> None:
        functools.update_wrapper(self, reference)
        self.name = reference.__name__
        self._check = check
        self._found: dict[tuple[str, torch.device], Callable[..., R]] = {}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._run("auto", *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    def using(self, backend: str) -> Callable[P, R]:
        """This op on "triton", "cpu", "reference" or "auto"."""
        if backend not in BACKENDS:
            raise InputError(
                f"no kernels are called {backend!r}{suggestion(backend, BACKENDS)}; choose from {BACKENDS}"
            )
        return functools.partial(self._run, backend)

    def _run(self, backend: str, /, *args: Any, **kwargs: Any) -> R:
        self._check(*args, **kwargs)
        tensors = _tensors((*args, *kwargs.values()))
        device = tensors[0].device
        for tensor in tensors:
            if tensor.device != device:
                raise KernelError(f"{self.name} was given tensors on both {device} and {tensor.device}")
        if backend != "reference":
            expect_no_gradient(self.name, tensors)
        function = self._found.get((backend, device))
        if function is None:  # Imported only now: numba and Triton each cost time and memory.
            module = importlib.import_module(f"zoo.kernels.ops.{self.name}.{_FILES[resolve_backend(backend, device)]}")
            function = self._found[backend, device] = getattr(module, self.name)
        if device.type != "meta" and torch.is_autocast_enabled(device.type):  # An op's dtypes are part of its contract.
            with torch.autocast(device.type, enabled=False):
                return function(*args, **kwargs)
        return function(*args, **kwargs)


def _named(name: str) -> Op[..., Any]:
    return getattr(importlib.import_module("zoo.kernels.table"), name)
