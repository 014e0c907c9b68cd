"""`causal_conv` and its gradient, registered with PyTorch.

The fused op writes states in place, which autograd cannot follow. `causal_conv_from` returns them instead.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from zoo.kernels.backends import backward_kernels, forward_kernel
from zoo.kernels.flat import flat_segments, segments_from, states_from
from zoo.kernels.layout import Segments, States, state_tensors
from zoo.kernels.library import cast_like, empty_like, refuse_gradient, register
from zoo.kernels.op import Op
from zoo.kernels.ops.causal_conv import reference
from zoo.kernels.scan import chain, slot_for_each_segment


@register(fake=lambda x, *others: x.new_empty(x.shape), mutates=("initial", "final", "snapshots"))
def _causal_conv(
    backend: str, x: Tensor, weight: Tensor, starts: Tensor, parents: Tensor, longest: int, has_parents: bool,
    initial: Tensor | None, final: Tensor | None, read: Tensor | None, write: Tensor | None, snapshots: Tensor | None,
) -> Tensor:  # fmt: skip
    """`initial` counts as written because it may be the same tensor as `final`."""
    segments = segments_from(x, starts, parents, longest, has_parents)
    states = states_from(initial, final, read, write)
    return forward_kernel("causal_conv", backend)(x, weight, segments, states=states, snapshots=snapshots)


@register(fake=lambda x, weight, initial, *others: empty_like(x, weight, initial))
def _causal_conv_backward(
    backend: str, x: Tensor, weight: Tensor, initial: Tensor, starts: Tensor, parents: Tensor, longest: int,
    grad: Tensor, grad_final: Tensor,
) -> list[Tensor]:  # fmt: skip
    tensors = (tensor.contiguous() for tensor in (initial, grad, grad_final))
    segments = segments_from(x, starts, parents, longest, False)
    gradients = backward_kernels("causal_conv", backend).gradients(x, weight, *tensors, segments)
    return cast_like(gradients, x, weight, initial)


def _save(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    ctx.backend, *tensors, ctx.longest = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, *grads: Tensor) -> Any:
    return None, *_causal_conv_backward(ctx.backend, *ctx.saved_tensors, ctx.longest, *grads), None, None, None


@register(fake=lambda x, weight, initial, *others: tuple(empty_like(x, initial)), save=_save, backward=_backward)
def _causal_conv_from(
    backend: str, x: Tensor, weight: Tensor, initial: Tensor, starts: Tensor, parents: Tensor, longest: int
) -> tuple[Tensor, Tensor]:
    """The output and each segment's last state, from each segment's first state. No segment has a parent."""
    states = slot_for_each_segment(initial)
    segments = segments_from(x, starts, parents, longest, False)
    return forward_kernel("causal_conv", backend)(x, weight, segments, states=states), states.final


def tuned(
    backend: str, x: Tensor, weight: Tensor, segments: Segments,
    *, states: States | None = None, snapshots: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return _causal_conv(backend, x, weight, *flat_segments(segments), *state_tensors(states), snapshots)


def differentiable(
    backend: str, x: Tensor, weight: Tensor, segments: Segments,
    *, states: States | None = None, snapshots: Tensor | None = None,
) -> Tensor:  # fmt: skip
    if snapshots is not None:
        refuse_gradient("causal_conv", "with snapshots")

    def run(inputs: Sequence[Tensor], segments: Segments, initial: Tensor) -> Sequence[Tensor]:
        return _causal_conv_from(
            backend, inputs[0], weight, initial, segments.starts, segments.parents, segments.longest
        )

    return chain(run, [x], (weight.shape[2] - 1, x.shape[1]), segments, states)


causal_conv = Op(reference.causal_conv, reference.check, tuned, differentiable)
