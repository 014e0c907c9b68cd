"""The gradient of the router's logits [T, E], from that of the top-k weights w [T, top_k].

With delta = sum(w * dw), a chosen expert's logit gets w * (dw - delta). Any other gets -delta * softmax(logits), or 0
if the weights were renormalised. One program owns one token.
"""

import math

from torch import Tensor

from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import Pointer, at


@kernel
def _gradient(
    token: int, logits: Pointer, topk_weights: Pointer, topk_ids: Pointer, grad_weights: Pointer, grad_logits: Pointer,
    experts: int, top_k: int, renormalize: int,
) -> None:  # fmt: skip
    first = token * top_k
    scores = at(logits, token * experts)
    dlogits = at(grad_logits, token * experts)
    delta = 0.0
    for i in range(first, first + top_k):
        delta += topk_weights[i] * grad_weights[i]
    # An expert's probability is the top expert's times exp(the difference of their logits), so no softmax is needed.
    for expert in range(experts):
        dlogits[expert] = (
            0.0 if renormalize else -delta * topk_weights[first] * math.exp(scores[expert] - scores[topk_ids[first]])
        )
    for i in range(first, first + top_k):
        dlogits[topk_ids[i]] = topk_weights[i] * (grad_weights[i] - delta)


def gradient(logits: Tensor, topk_weights: Tensor, topk_ids: Tensor, grad_weights: Tensor, renormalize: bool) -> Tensor:
    rows, experts = logits.shape
    top_k = topk_weights.shape[1]
    grad_logits = topk_weights.new_empty(logits.shape)
    _gradient[rows](
        fp32(logits).contiguous(), topk_weights, topk_ids, grad_weights, grad_logits, experts, top_k, renormalize
    )
    return grad_logits
