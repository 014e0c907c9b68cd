"""The gradient of the router's logits [T, E]. One program owns one token."""

import math

from torch import Tensor

from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import Pointer, at


@kernel
def _gradient(
    token: int, logits: Pointer, shares: Pointer, chosen: Pointer, grad: Pointer, out: Pointer,
    experts: int, top_k: int, renormalize: int,
) -> None:  # fmt: skip
    first, own, result, along = token * top_k, at(logits, token * experts), at(out, token * experts), 0.0
    for pair in range(first, first + top_k):
        along += shares[pair] * grad[pair]
    for expert in range(experts):  # A probability is the likeliest one's times the ratio of the two.
        result[expert] = 0.0 if renormalize else -along * shares[first] * math.exp(own[expert] - own[chosen[first]])
    for pair in range(first, first + top_k):
        result[chosen[pair]] = shares[pair] * (grad[pair] - along)


def gradient(logits: Tensor, shares: Tensor, chosen: Tensor, grad: Tensor, renormalize: bool) -> Tensor:
    out = shares.new_empty(logits.shape)
    _gradient[len(out)](
        fp32(logits).contiguous(), shares, chosen, grad, out, out.shape[1], shares.shape[1], renormalize
    )
    return out
