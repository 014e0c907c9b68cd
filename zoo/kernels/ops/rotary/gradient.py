"""The norms run apart, and the gradient of a rotation is the rotation the other way."""

from typing import Any

from torch import Tensor

from zoo.kernels.autograd import Backend, Gradients, Step, node, refuse
from zoo.kernels.layout import Pages
from zoo.kernels.ops.rms_norm.gradient import rms_norm


def rotary(
    backend: Backend,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
    v: Tensor | None = None,
    pages: Pages | None = None,
    slots: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if pages is not None or cos.requires_grad or sin.requires_grad:
        refuse("rotary", "through pages, or of the angles")
    if q_weight is not None and k_weight is not None:
        q, k = (
            rms_norm(backend, x.flatten(0, 1), weight, eps, zero_centered=zero_centered).view(x.shape)
            for x, weight in ((q, q_weight), (k, k_weight))
        )
    turn = backend.forward("rotary")

    def forward(q: Tensor, k: Tensor) -> Any:
        return turn(q, k, cos, sin), []

    def backward(step: Step) -> Gradients:
        return turn(*step.grads, cos, -sin)

    return node(forward, backward, q, k)
