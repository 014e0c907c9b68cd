"""What each op's `gradient.py` is written with.

Such a file has the op's function with a `Backend` as its first argument. It builds the op from forward and backward
kernels, in the same way for both tuned backends.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from zoo.errors import KernelError

Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class Backend:
    file: str  # "cpu" or "gpu"

    def forward(self, op: str) -> Any:
        return getattr(importlib.import_module(f"zoo.kernels.ops.{op}.{self.file}"), op)

    def backward(self, op: str) -> Any:
        """The module with the op's backward kernels."""
        return importlib.import_module(f"zoo.kernels.ops.{op}.{self.file}_backward")


@dataclass(frozen=True)
class Step:
    """What a backward function is called with."""

    kept: Sequence[Any]
    grads: Sequence[Tensor]  # of each output
    wanted: Sequence[bool]  # of each input


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Any], backward: Callable[[Step], Gradients], *inputs: Any) -> Any:
        outputs, kept = forward(*inputs)
        ctx.differentiate = backward
        ctx.save_for_backward(*kept)
        return tuple(output.detach() for output in outputs)  # As views, they could not be edited in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        step = Step(ctx.saved_tensors, [grad.contiguous() for grad in grads], ctx.needs_input_grad[2:])
        if grads[0].is_meta:
            return None, None, *ctx.differentiate(step)
        with torch.autocast(grads[0].device.type, enabled=False):
            return None, None, *ctx.differentiate(step)


def node(
    forward: Callable[..., tuple[Sequence[Tensor], Sequence[Tensor | None]]],
    backward: Callable[[Step], Gradients],
    *inputs: Tensor | None,
) -> tuple[Tensor, ...]:
    """`forward(*inputs)` gives the outputs, and the tensors to keep for `backward`, which gives each input's gradient.

    Neither may hold an activation in its closure, where gradient checkpointing could not free it.
    """
    return _Node.apply(forward, backward, *inputs)


def simple_node(forward: Callable[..., Tensor], backward: Callable[..., Gradients], *inputs: Tensor | None) -> Tensor:
    """One output, whose gradient `backward` is given after the inputs."""
    return node(lambda *own: ([forward(*own)], own), lambda step: backward(*step.kept, *step.grads), *inputs)[0]


def refuse(op: str, what: str) -> NoReturn:
    raise KernelError(f'the tuned {op} gives no gradient {what}; use torch.no_grad(), or kernels="reference"')
