"""Giving one module another `forward`, for the layers that transformers has no registry for.

The module moves to a subclass of its class, with the same name. It keeps its parameters and hooks, and peft and
transformers still recognise it. A `forward` on the instance would not last: with its hub kernels on, as they are by
default, transformers removes that from norms, routers and delta layers at every change between `train()` and `eval()`.
"""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zoo.errors import UnsupportedError


@dataclass(frozen=True)
class Site:
    """What a patched layer knows beyond its module."""

    name: str  # the module's path when it was patched, for errors
    backend: str


@functools.cache
def _subclass(base: Any, function: Callable[..., Any]) -> Any:
    @functools.wraps(base.forward)  # Trainers choose a data set's columns by its parameters.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (site := vars(self).get("_zoo_site")) is None:  # Another library may hold this function past `unpatch`.
            return base.forward(self, *args, **kwargs)
        return function(self, site, *args, **kwargs)

    members = {
        "__module__": base.__module__,  # transformers looks up a model's source and its recorded outputs by this.
        "__reduce_ex__": lambda self, protocol: (_blank, (base, function), self.__getstate__()),
        "_zoo_base": base,
        "forward": forward,
        "kernel_condition": staticmethod(lambda module: False),  # Hub kernels leave such a layer alone.
    }
    return type(base.__name__, (base,), members)


def _blank(base: Any, function: Callable[..., Any]) -> Any:
    """For `pickle` and `copy`, which cannot find the subclass by its name."""
    return object.__new__(_subclass(base, function))


def unpatched_type(module: nn.Module) -> type:
    return vars(type(module)).get("_zoo_base", type(module))


def original_forward(module: Any) -> Callable[..., Any]:
    """transformers' own, for a patched module."""
    return functools.partial(module._zoo_base.forward, module)


def _instance_attribute(module: nn.Module) -> str:
    """With a device map, accelerate's `forward` moves the tensors, and then calls the module's own by this name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def has_foreign_forward(module: nn.Module) -> bool:
    """A hub kernel does not count, since it computes what the class does."""
    current = vars(module).get(_instance_attribute(module))
    is_own = current is None or getattr(current, "__func__", None) is type(module).forward
    return not is_own and "_kernel_repo" not in vars(module)


def check_replaceable(name: str, module: nn.Module) -> None:
    if has_foreign_forward(module):
        raise UnsupportedError(
            f"other code has replaced the forward of {name or 'the model'} ({type(module).__name__}), "
            "and zoo would discard it; undo that first"
        )


def _change_class(module: nn.Module, cls: Any) -> None:
    stays_wrapped = has_foreign_forward(module)
    module.__class__ = cls
    if stays_wrapped:
        return
    vars(module).pop("_kernel_repo", None)
    if _instance_attribute(module) == "forward":
        vars(module).pop("forward", None)
    else:
        vars(module)["_old_forward"] = types.MethodType(cls.forward, module)


def replace(module: nn.Module, function: Callable[..., Any], site: Site) -> None:
    """`function` takes the module and the site before the arguments of `forward`."""
    if not hasattr(type(module), "_zoo_base"):  # FSDP's subclass of a patched class keeps it past `unpatch`.
        _change_class(module, _subclass(unpatched_type(module), function))
    vars(module)["_zoo_site"] = site


def restore(module: nn.Module) -> None:
    if vars(module).pop("_zoo_site", None):
        _change_class(module, unpatched_type(module))


def autocast_input(x: Tensor) -> Tensor:
    """`x` as autocast would give it to a product. zoo's ops ignore autocast, and compute in their input's dtype."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x
