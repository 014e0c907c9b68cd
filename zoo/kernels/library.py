"""Registering kernels with `torch.library`, as `torch.ops.zoo.*`.

A registered op takes the name of a backend first, and then only tensors and numbers. Its results are new, contiguous
tensors. Its arguments are not checked: the public functions do that. The dispatcher costs as much as a small kernel, so
a call that nothing differentiates, traces or profiles goes straight to the op's implementation. Under `torch.no_grad`,
its results may then be views of the op's own scratch memory.

`torch.library.custom_op` is not used, because the first call of such an op imports PyTorch's compiler, which takes a
second and 120 MB.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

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

        def launch(backend: str, *arguments: Any) -> Any:
            device = common_device(name, arguments)
            return without_autocast(device, function, resolve_backend(backend, device), *arguments)

        def run(*arguments: Any) -> Any:
            return _as_new_tensors(launch(*arguments))

        def run_fake(backend: str, *arguments: Any) -> Any:
            resolve_backend(backend, common_device(name, arguments))
            return fake(*arguments)

        IMPLEMENTATIONS[op] = run
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(op, run_fake, lib=_LIBRARY)
        if not mutates:
            torch.library.register_autograd(op, backward or _no_gradient, setup_context=save, lib=_LIBRARY)

        def call(*arguments: Any) -> Any:
            if forward_ad._current_level >= 0:
                _refuse_tangents(name, arguments)
            if _is_observed():
                return op(*arguments)
            if not torch.is_grad_enabled():
                return launch(*arguments)
            return op(*arguments) if any(tensor.requires_grad for tensor in _tensors(arguments)) else run(*arguments)

        return call

    return decorate


def is_traced() -> bool:
    """Whether the compiler, a dispatch mode or `torch.func` is active. Their tensors may have no memory."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
    )


def _is_observed() -> bool:
    """Whether any of those, or the profiler, may want to see an op that is called now."""
    return is_traced() or torch.autograd._profiler_enabled()


def _tensors(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        yield from (item for item in (argument if type(argument) is list else (argument,)) if isinstance(item, Tensor))


def _refuse_tangents(op: str, arguments: Iterable[Any]) -> None:
    """PyTorch would drop them without a word."""
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in _tensors(arguments)):
        raise KernelError(f'the tuned {op} has no forward-mode derivative; use kernels="reference"')


def common_device(op: str, arguments: Iterable[Any]) -> torch.device:
    """The one device of all tensors among the arguments, and in their lists."""
    first = None
    for argument in arguments:
        for item in argument if type(argument) is list else (argument,):
            if isinstance(item, Tensor) and item.device != first:
                if first is not None:
                    raise KernelError(f"{op} was given tensors on both {first} and {item.device}")
                first = item.device
    assert first is not None
    return first


def without_autocast(device: torch.device, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function with autocast off, since an op's dtypes are part of its contract."""
    if not torch._C._is_any_autocast_enabled() or device.type == "meta":
        return function(*args, **kwargs)
    with torch.autocast(device.type, enabled=False):
        return function(*args, **kwargs)


def _as_new_tensors(result: Any) -> Any:
    """A kernel may return a view of its scratch memory, which PyTorch would not let the caller edit in place."""
    if result is None:
        return None
    if isinstance(result, (list, tuple)):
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
