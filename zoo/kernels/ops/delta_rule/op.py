"""`delta_rule` and its gradient, registered with PyTorch.

The fused op writes states in place, which autograd cannot follow. `delta_rule_from` returns them instead. It keeps only
its inputs for the backward kernels, which form the states between them again.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from zoo.kernels.backends import backward_kernels, forward_kernel
from zoo.kernels.flat import flat_segments, flat_tree, leading_singles, segments_from, states_from, tree_from
from zoo.kernels.layout import Segments, States, state_tensors
from zoo.kernels.library import cast_like, empty_like, refuse_gradient, register
from zoo.kernels.op import Op
from zoo.kernels.ops.delta_rule import reference
from zoo.kernels.scan import chain, slot_for_each_segment


@register(fake=lambda q, k, v, *others: v.new_empty(v.shape), mutates=("initial", "final", "snapshots"))
def _delta_rule(
    backend: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    A_log: Tensor | None, dt_bias: Tensor | None, starts: Tensor, parents: Tensor, longest: int, has_parents: bool,
    breadth_first: Tensor | None, depth_first: Tensor | None, subtrees: Tensor | None, generation_sizes: list[int],
    initial: Tensor | None, final: Tensor | None, read: Tensor | None, write: Tensor | None, snapshots: Tensor | None,
    singles: int,
) -> Tensor:  # fmt: skip
    """`initial` counts as written because it may be the same tensor as `final`."""
    tree = tree_from(breadth_first, depth_first, subtrees, generation_sizes)
    segments = segments_from(q, starts, parents, longest, has_parents, singles, tree)
    states = states_from(initial, final, read, write)
    return forward_kernel("delta_rule", backend)(
        q, k, v, g, beta, segments, A_log=A_log, dt_bias=dt_bias, states=states, snapshots=snapshots
    )


@register(fake=lambda *arguments: empty_like(*arguments[:6]))
def _delta_rule_backward(
    backend: str, initial: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    starts: Tensor, parents: Tensor, longest: int, grad: Tensor, grad_final: Tensor,
) -> list[Tensor]:  # fmt: skip
    inputs = initial, q, k, v, g, beta
    tensors = (tensor.contiguous() for tensor in (*inputs, grad, grad_final))
    segments = segments_from(q, starts, parents, longest, False)
    grad_initial, grad_q, grad_k, *others = backward_kernels("delta_rule", backend).gradients(*tensors, segments)
    if v.shape[1] > q.shape[1]:  # Each value head has left a gradient for the key head that it shares.
        grad_q, grad_k = (by_head.unflatten(1, (q.shape[1], -1)).sum(2) for by_head in (grad_q, grad_k))
    return cast_like([grad_initial, grad_q, grad_k, *others], *inputs)


def _save(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    ctx.backend, *tensors, ctx.longest = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, *grads: Tensor) -> Any:
    return None, *_delta_rule_backward(ctx.backend, *ctx.saved_tensors, ctx.longest, *grads), None, None, None


@register(fake=lambda initial, q, k, v, *others: tuple(empty_like(v, initial)), save=_save, backward=_backward)
def _delta_rule_from(
    backend: str, initial: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    starts: Tensor, parents: Tensor, longest: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and each segment's last state, from each segment's first state. No segment has a parent."""
    states = slot_for_each_segment(initial)
    segments = segments_from(q, starts, parents, longest, False)
    return forward_kernel("delta_rule", backend)(q, k, v, g, beta, segments, states=states), states.final


def tuned(
    backend: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, segments: Segments,
    *, A_log: Tensor | None = None, dt_bias: Tensor | None = None,
    states: States | None = None, snapshots: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return _delta_rule(
        backend, q, k, v, g, beta, A_log, dt_bias, *flat_segments(segments), *flat_tree(segments),
        *state_tensors(states), snapshots, leading_singles(segments),
    )  # fmt: skip


def differentiable(
    backend: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, segments: Segments,
    *, A_log: Tensor | None = None, dt_bias: Tensor | None = None,
    states: States | None = None, snapshots: Tensor | None = None,
) -> Tensor:  # fmt: skip
    if snapshots is not None:
        refuse_gradient("delta_rule", "with snapshots")

    def run(inputs: Sequence[Tensor], segments: Segments, initial: Tensor) -> Sequence[Tensor]:
        q, k, v, g, beta = inputs
        return _delta_rule_from(backend, initial, q, k, v, g, beta, segments.starts, segments.parents, segments.longest)

    state_shape = v.shape[1], q.shape[2], v.shape[2]
    return chain(run, [q, k, v, *reference.gates(g, beta, A_log, dt_bias)], state_shape, segments, states)


delta_rule = Op(reference.delta_rule, reference.check, tuned, differentiable)
