"""The weights are formed again from the log-sum-exp. With P the weights and `mean` each query's dO . O - dlse:

dS = P (dO V^T - mean)     dQ = dS K / sqrt(D)     dK = dS^T Q / sqrt(D)     dV = P^T dO
"""

from typing import Any

import torch
from torch import Tensor

from zoo.kernels.autograd import Backend, Gradients, Step, node
from zoo.kernels.layout import Segments


def attention(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, segments: Segments,
    *, causal: bool = True, lse: Tensor | None = None,
) -> Tensor:  # fmt: skip
    def forward(q: Tensor, k: Tensor, v: Tensor) -> Any:
        sums = q.new_empty(q.shape[:2], dtype=torch.float32)
        out = backend.forward("attention")(q, k, v, segments, causal=causal, lse=sums)
        return [out, sums], [q, k, v, sums, out]

    def backward(step: Step) -> Gradients:
        (*inputs, out), (grad, of_sums) = step.kept, step.grads
        mean = (grad.float() * out).sum(2) - of_sums
        dense = (tensor.contiguous() for tensor in inputs)
        return backend.backward("attention").gradients(*dense, grad, mean, segments, bool(causal))

    out, sums = node(forward, backward, q, k, v)
    if lse is not None:
        lse.copy_(sums)
    return out
