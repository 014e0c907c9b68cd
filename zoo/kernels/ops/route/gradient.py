"""With c = sum(shares * dshares): a chosen logit gets share * dshare, and every logit loses c times its probability.

After renormalisation that probability is the share, which is 0 for the experts that were not chosen.
"""

from typing import Any

from torch import Tensor

from zoo.kernels.autograd import Backend, Gradients, Step, node


def route(backend: Backend, logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, ...]:
    def forward(logits: Tensor) -> Any:
        routing = backend.forward("route")(logits, top_k, renormalize=renormalize)
        return routing, [logits, *routing]

    def backward(step: Step) -> Gradients:
        return [backend.backward("route").gradient(*step.kept, step.grads[0], bool(renormalize))]

    return node(forward, backward, logits)
