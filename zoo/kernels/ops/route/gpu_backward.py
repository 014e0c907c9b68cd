"""The gradient of the router's logits [T, E], from that of the top-k weights w [T, top_k].

With delta = sum(w * dw), a chosen expert's logit gets w * (dw - delta). Any other gets -delta * softmax(logits), or 0
if the weights were renormalised. One program, of one warp, owns one token.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps


@triton.jit
def _gradient(
    logits: tl.tensor, topk_weights: tl.tensor, topk_ids: tl.tensor, grad_weights: tl.tensor, grad_logits: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr, K_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK)
    rank = tl.arange(0, K_BLOCK)
    offsets = token * TOP_K + rank
    mask = rank < TOP_K
    w = tl.load(topk_weights + offsets, mask, 0.0)
    dw = tl.load(grad_weights + offsets, mask, 0.0)
    delta = tl.sum(w * dw)
    one_hot = tl.load(topk_ids + offsets, mask, -1)[:, None] == expert[None, :]
    dlogits = tl.sum(tl.where(one_hot, (w * (dw - delta if RENORMALIZE else dw))[:, None], 0.0), 0)
    if not RENORMALIZE:  # w is then the softmax itself, so this gives the chosen experts their -w * delta too.
        scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, -float("inf")).to(tl.float32)
        exponentials = tl.exp(scores - tl.max(scores))
        dlogits -= delta * exponentials / tl.sum(exponentials)
    tl.store(grad_logits + token * EXPERTS + expert, dlogits, expert < EXPERTS)


def gradient(logits: Tensor, topk_weights: Tensor, topk_ids: Tensor, grad_weights: Tensor, renormalize: bool) -> Tensor:
    rows, experts = logits.shape
    top_k = topk_weights.shape[1]
    grad_logits = logits.new_empty(logits.shape)
    launch_with_best_warps(
        _gradient, (rows,), 1, logits.contiguous(), topk_weights, topk_ids, grad_weights, grad_logits,
        EXPERTS=experts, TOP_K=top_k, RENORMALIZE=renormalize,
        BLOCK=triton.next_power_of_2(experts), K_BLOCK=triton.next_power_of_2(top_k),
    )  # fmt: skip
    return grad_logits
