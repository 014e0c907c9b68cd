"""One op, its three implementations, and the guard in front of them."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from zoo.choices import BACKENDS
from zoo.errors import InputError, KernelError, suggestion
from zoo.kernels.autograd import Backend
from zoo.kernels.layout import ExpertWeights, Pages, PageTable, Segments, States
from zoo.kernels.quantized import Quantized

P = ParamSpec("P")
R = TypeVar("R")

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


def _tensors(arguments: Iterable[Any], lists: Any = (tuple, list)) -> list[Tensor]:
    """Sequences other than `lists` are left alone, since they may look up hundreds of experts one by one."""
    found = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            found.append(argument)
        elif isinstance(argument, lists) and not isinstance(argument, str):
            found += _tensors(argument, lists)
        elif isinstance(argument, Segments):
            found += argument.starts, argument.parents
        elif isinstance(argument, (Pages, PageTable, States, ExpertWeights, Quantized)):
            found += _tensors(vars(argument).values(), lists)
    return found


class Op(Generic[P, R]):
    """Calling an op runs the tuned kernel for its tensors' device. `op.using(backend)` chooses one."""

    def __init__(self, reference: Callable[P, R], check: Callable[..., None]) -> None:
        functools.update_wrapper(self, reference)
        self.name = reference.__name__
        self._check = check
        self._found: dict[tuple[str, torch.device, bool], Callable[..., R]] = {}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """The same as `using("auto")`."""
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
        recording = backend != "reference" and torch.is_grad_enabled()
        tensors = _tensors((*args, *kwargs.values()), Sequence if recording else (tuple, list))
        device = tensors[0].device
        for tensor in tensors:
            if tensor.device != device:
                raise KernelError(f"{self.name} was given tensors on both {device} and {tensor.device}")
        key = backend, device, recording and any(tensor.requires_grad for tensor in tensors)
        function = self._found.get(key) or self._found.setdefault(key, self._find(*key))
        if device.type != "meta" and torch.is_autocast_enabled(device.type):  # An op's dtypes are part of its contract.
            with torch.autocast(device.type, enabled=False):
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    def _find(self, backend: str, device: torch.device, differentiable: bool) -> Callable[..., R]:
        """Imported only now: numba and Triton each cost time and memory."""
        kernels = Backend(_FILES[resolve_backend(backend, device)])
        if not differentiable:
            return kernels.forward(self.name)
        return functools.partial(
            getattr(importlib.import_module(f"zoo.kernels.ops.{self.name}.gradient"), self.name), kernels
        )


def _named(name: str) -> Op[..., Any]:
    return getattr(importlib.import_module("zoo.kernels.table"), name)
