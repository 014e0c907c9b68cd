"""topk_weights, topk_ids = top_k(softmax(logits)), with the weights scaled to sum to 1 if RENORMALIZE.

logits is [T, E], and both results are [T, top_k], likeliest first. One program owns one token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps


@triton.jit
def _route(
    logits: tl.tensor, topk_weights: tl.tensor, topk_ids: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr, K_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK)
    rank = tl.arange(0, K_BLOCK)
    available = expert < EXPERTS
    scores = tl.load(logits + token * EXPERTS + expert, available, -float("inf")).to(tl.float32)
    exponentials = tl.exp(scores - tl.max(scores))
    probabilities = exponentials / tl.sum(exponentials)
    # NaN equals nothing, so it is ranked as -inf. Otherwise the search below could return an id that is out of range.
    scores = tl.where(scores == scores, scores, -float("inf"))
    ids = tl.zeros((K_BLOCK,), tl.int32)
    weights = tl.zeros((K_BLOCK,), tl.float32)
    for i in range(TOP_K):
        best_score = tl.max(tl.where(available, scores, -float("inf")))
        best = tl.min(tl.where(available & (scores == best_score), expert, BLOCK))  # Ties go to the lower id.
        ids = tl.where(rank == i, best, ids)
        weights = tl.where(rank == i, tl.sum(tl.where(expert == best, probabilities, 0.0)), weights)
        available &= expert != best
    if RENORMALIZE:
        weights /= tl.sum(weights)
    tl.store(topk_weights + token * TOP_K + rank, weights, rank < TOP_K)
    tl.store(topk_ids + token * TOP_K + rank, ids, rank < TOP_K)


def route(logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    topk_weights = logits.new_empty(rows, top_k, dtype=torch.float32)
    topk_ids = logits.new_empty(rows, top_k, dtype=torch.int32)
    launch_with_best_warps(
        _route, (rows,), 1, logits.contiguous(), topk_weights, topk_ids,
        EXPERTS=experts, TOP_K=top_k, RENORMALIZE=renormalize,
        BLOCK=triton.next_power_of_2(experts), K_BLOCK=triton.next_power_of_2(top_k),
    )  # fmt: skip
    return topk_weights, topk_ids
