"""Gradient checkpointing: keeping a block's input in place of its activations, and running it again in backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def run(function: Callable[..., Any], *args: Any, again: bool) -> Any:
    return checkpoint(function, *args, use_reentrant=False) if again and torch.is_grad_enabled() else function(*args)
