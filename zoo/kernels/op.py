"""The public form of an op: it checks its arguments, and calls the reference or the ops registered with PyTorch."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from zoo.choices import BACKENDS
from zoo.errors import InputError, suggestion
from zoo.kernels.layout import ExpertWeights, Pages, PageTable, Segments, States
from zoo.kernels.library import common_device, without_autocast
from zoo.kernels.quantized import Quantized

P = ParamSpec("P")
R = TypeVar("R")


class Op(Generic[P, R]):
    """Calling an op runs the tuned kernel for its tensors' device. `op.using(backend)` chooses one."""

    def __init__(
        self,
        reference: Callable[P, R],
        check: Callable[..., None],
        tuned: Callable[..., Any],
        differentiable: Callable[..., Any] | None = None,
    ) -> None:
        """`tuned` takes a backend's name before the op's arguments.

        So does `differentiable`, which serves when a gradient is needed and the fused kernel has none.
        """
        functools.update_wrapper(self, reference)
        self.__module__ = tuned.__module__  # where pickle finds it by name
        self.name = reference.__name__
        self._reference = reference
        self._check = check
        self._tuned = tuned
        self._differentiable = differentiable

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """The same as `using("auto")`."""
        return self._run("auto", *args, **kwargs)

    def __reduce__(self) -> str:
        return self.name

    def using(self, backend: str) -> Callable[P, R]:
        """This op on "triton", "cpu", "reference" or "auto"."""
        if backend not in BACKENDS:
            raise InputError(
                f"no kernels are called {backend!r}{suggestion(backend, BACKENDS)}; choose from {BACKENDS}"
            )
        return functools.partial(self._run, backend)

    def _run(self, backend: str, /, *args: Any, **kwargs: Any) -> R:
        self._check(*args, **kwargs)
        if backend == "reference":
            # Only lists and tuples are searched, since another sequence may look up hundreds of experts one by one.
            device = common_device(self.name, _tensors_in((*args, *kwargs.values()), (tuple, list)))
            return without_autocast(device, self._reference, *args, **kwargs)
        if self._differentiable and torch.is_grad_enabled():
            tensors = _tensors_in((*args, *kwargs.values()), Sequence)
            if any(tensor.requires_grad for tensor in tensors):
                return without_autocast(tensors[0].device, self._differentiable, backend, *args, **kwargs)
        return self._tuned(backend, *args, **kwargs)


def _tensors_in(arguments: Iterable[Any], sequence_types: Any) -> list[Tensor]:
    tensors = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif isinstance(argument, sequence_types) and not isinstance(argument, str):
            tensors += _tensors_in(argument, sequence_types)
        elif isinstance(argument, Segments):
            tensors += argument.starts, argument.parents
        elif isinstance(argument, (Pages, PageTable, States, ExpertWeights, Quantized)):
            tensors += _tensors_in(vars(argument).values(), sequence_types)
    return tensors
