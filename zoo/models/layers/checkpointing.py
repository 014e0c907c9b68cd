"""Gradient checkpointing: keeping a block's input in place of its activations, and running it again in backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zoo.errors import InputError
from zoo.models.revision import Survey


def call(module: nn.Module, *args: Any, recompute: bool, function: Callable[..., Any] | None = None) -> Any:
    """Call the module, or a function that uses it. With `recompute`, the backward pass calls it again."""
    function = function or module
    if not (recompute and torch.is_grad_enabled()):
        return function(*args)
    if torch.compiler.is_compiling():  # The compiler recomputes from its own graph, which cannot change.
        return checkpoint(function, *args, use_reentrant=False)
    survey = Survey(module)
    wiring = survey.wiring()

    def call_unchanged(*args: Any) -> Any:
        if survey.wiring() != wiring:
            raise InputError(
                "backward runs the head and checkpointed blocks again, and their hooks, parameters or adapter have "
                "changed since the forward pass; call backward before they do"
            )
        return function(*args)

    return checkpoint(call_unchanged, *args, use_reentrant=False)
