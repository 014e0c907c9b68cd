from collections.abc import Sequence
from typing import Any

from torch import Tensor

from zoo.kernels.autograd import Backend, Gradients, Step, node, refuse
from zoo.kernels.layout import Segments, States
from zoo.kernels.scan import chain, own_slots


def causal_conv(
    backend: Backend, x: Tensor, weight: Tensor, segments: Segments,
    *, states: States | None = None, snapshots: Tensor | None = None,
) -> Tensor:  # fmt: skip
    if snapshots is not None:
        refuse("causal_conv", "with snapshots")

    def run(inputs: Sequence[Tensor], segments: Segments, initial: Tensor) -> Sequence[Tensor]:
        def forward(x: Tensor, weight: Tensor, initial: Tensor) -> Any:
            slots = own_slots(initial)
            out = backend.forward("causal_conv")(x, weight, segments, states=slots)
            return [out, slots.final], [x, weight, slots.initial]

        def backward(step: Step) -> Gradients:
            return backend.backward("causal_conv").gradients(*step.kept, *step.grads, segments)

        return node(forward, backward, *inputs, weight, initial)

    return chain(run, [x], (weight.shape[2] - 1, x.shape[1]), segments, states)
