"""Registering kernels with `torch.library`, as `torch.ops.zoo.*`.

A registered op takes the name of a backend first, and then only tensors and numbers. Its results are new, contiguous
tensors. Its arguments are not checked: the public functions do that.

`torch.library.custom_op` is not used, because the first call of such an op imports PyTorch's compiler, which takes a
second and 120 MB.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.backends import resolve_backend

Function = Callable[..., Any]

_LIBRARY = torch.library.Library("zoo", "DEF")
# The Python behind each registered op, for a dispatch mode that wants to see the launches within it.
IMPLEMENTATIONS: dict[Any, Function] = {}


def register(
    fake: Function,
    *,
    save: Callable[..., None] | None = None,
    backward: Function | None = None,
    mutates: Sequence[str] = (),
) -> Callable[[Function], Function]:
    """Decorates a function that launches kernels, and gives the op of its name in its place.

    `fake` takes the same arguments without the backend, and returns empty results. `save` and `backward` are the
    `setup_context` and `backward` of `torch.library.register_autograd`.
    """

    def decorate(function: Function) -> Function:
        name = function.__name__.lstrip("_")
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        op = getattr(torch.ops.zoo, name).default

        def run(backend: str, *arguments: Any) -> Any:
            device = common_device(name, arguments)
            return _as_new_tensors(without_autocast(device, function, resolve_backend(backend, device), *arguments))

        def run_fake(backend: str, *arguments: Any) -> Any:
            resolve_backend(backend, common_device(name, arguments))
            return fake(*arguments)

        IMPLEMENTATIONS[op] = run
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(op, run_fake, lib=_LIBRARY)
        if not mutates:
            torch.library.register_autograd(op, backward or _no_gradient, setup_context=save, lib=_LIBRARY)
        return op

    return decorate


def common_device(op: str, arguments: Iterable[Any]) -> torch.device:
    """The one device of all tensors among the arguments, and in their lists."""
    devices = dict.fromkeys(
        item.device
        for argument in arguments
        for item in (argument if isinstance(argument, list) else (argument,))
        if isinstance(item, Tensor)
    )
    first, *others = devices
    if others:
        raise KernelError(f"{op} was given tensors on both {first} and {others[0]}")
    return first


def without_autocast(device: torch.device, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function with autocast off, since an op's dtypes are part of its contract."""
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return function(*args, **kwargs)
    with torch.autocast(device.type, enabled=False):
        return function(*args, **kwargs)


def _as_new_tensors(result: Any) -> Any:
    """A kernel may return a view of its scratch memory, which PyTorch would not let the caller edit in place."""
    if not isinstance(result, Tensor):
        return type(result)(map(_as_new_tensors, result))
    if result.storage_offset() or not result.is_contiguous():
        return result.clone(memory_format=torch.contiguous_format)
    return result if result._base is None else result.detach()


def empty_like(*tensors: Tensor | None) -> list[Tensor]:
    """For fake implementations: a contiguous tensor like each one that is given."""
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor is not None]


def cast_like(gradients: Sequence[Tensor | None], *inputs: Tensor | None) -> list[Tensor]:
    """The gradient of each input that is given, in that input's dtype and shape."""
    pairs = zip(gradients, inputs, strict=True)
    return [grad.to(x.dtype).reshape(x.shape) for grad, x in pairs if grad is not None and x is not None]


def refuse_gradient(op: str, what: str) -> NoReturn:
    raise KernelError(f'the tuned {op} gives no gradient {what}; use torch.no_grad(), or kernels="reference"')


def _no_gradient(ctx: Any, *grads: Any) -> NoReturn:
    raise KernelError('the tuned kernels give only first-order gradients; use kernels="reference"')
