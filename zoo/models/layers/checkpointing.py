"""Gradient checkpointing: keeping a block's input in place of its activations, and running it again in backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zoo.errors import InputError


def _arrangement(root: nn.Module) -> list[object]:
    found: list[object] = []
    for module in root.modules():
        own = vars(module)
        found += (
            *module._forward_hooks,
            *module._forward_pre_hooks,
            own.get("enabled"),
            own.get("dropout") and module.training,
        )
        if not own.get("_is_fsdp_managed_module"):  # FSDP swaps the parameters itself, and puts them back in time.
            found += map(id, module._parameters.values())
    return found


def run(module: nn.Module, *args: Any, again: bool, function: Callable[..., Any] | None = None) -> Any:
    """Call the module, or a function that uses it."""
    call = function or module
    if not (again and torch.is_grad_enabled()):
        return call(*args)
    first = _arrangement(module)

    def unchanged(*args: Any) -> Any:
        if _arrangement(module) != first:
            raise InputError(
                "backward runs the head and checkpointed blocks again, and their hooks, parameters or adapter have "
                "changed since the forward pass; call backward before they do"
            )
        return call(*args)

    return checkpoint(unchanged, *args, use_reentrant=False)
