"""Only the inputs and each segment's first state are kept: the backward kernels form the other states again."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from zoo.kernels.autograd import Backend, Gradients, Step, node, refuse
from zoo.kernels.layout import Segments, States
from zoo.kernels.ops.delta_rule.reference import gates
from zoo.kernels.scan import chain, own_slots


def delta_rule(
    backend: Backend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    segments: Segments,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    states: States | None = None,
    snapshots: Tensor | None = None,
) -> Tensor:
    if snapshots is not None:
        refuse("delta_rule", "with snapshots")
    (_, key_heads, key_dim), (_, heads, value_dim) = q.shape, v.shape

    def run(inputs: Sequence[Tensor], segments: Segments, initial: Tensor) -> Sequence[Tensor]:
        def forward(initial: Tensor, *inputs: Tensor) -> Any:
            slots = own_slots(initial)
            return [backend.forward("delta_rule")(*inputs, segments, states=slots), slots.final], [
                slots.initial,
                *inputs,
            ]

        def backward(step: Step) -> Gradients:
            kept = (tensor.contiguous() for tensor in step.kept)
            of_initial, of_q, of_k, *others = backend.backward("delta_rule").gradients(*kept, *step.grads, segments)
            if heads > key_heads:  # Each value head has left its own.
                of_q, of_k = (own.unflatten(1, (key_heads, -1)).sum(2) for own in (of_q, of_k))
            return of_initial, of_q, of_k, *others

        return node(forward, backward, initial, *inputs)

    return chain(run, [q, k, v, *gates(g, beta, A_log, dt_bias)], (heads, key_dim, value_dim), segments, states)
