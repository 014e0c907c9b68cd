"""Softmax, top-k and renormalisation of logits [T, E]. One program, of one warp, owns one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch


@triton.jit
def _route(
    logits: tl.tensor, shares: tl.tensor, chosen: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr, K_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, expert, slot = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, K_BLOCK)
    free = expert < EXPERTS
    scores = tl.load(logits + token * EXPERTS + expert, free, -float("inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores))
    probabilities = weights / tl.sum(weights)
    scores = tl.where(scores == scores, scores, -float("inf"))  # Or a NaN would match no expert below.
    ids, kept = tl.zeros((K_BLOCK,), tl.int32), tl.zeros((K_BLOCK,), tl.float32)
    for i in range(TOP_K):
        best = tl.min(tl.where(free & (scores == tl.max(tl.where(free, scores, -float("inf")))), expert, BLOCK))
        ids = tl.where(slot == i, best, ids)
        kept = tl.where(slot == i, tl.sum(tl.where(expert == best, probabilities, 0.0)), kept)
        free &= expert != best
    if RENORMALIZE:
        kept /= tl.sum(kept)
    tl.store(shares + token * TOP_K + slot, kept, slot < TOP_K)
    tl.store(chosen + token * TOP_K + slot, ids, slot < TOP_K)


def route(logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    shares, chosen = (logits.new_empty(rows, top_k, dtype=dtype) for dtype in (torch.float32, torch.int32))
    launch(
        _route, (rows,), logits.contiguous(), shares, chosen, EXPERTS=experts, TOP_K=top_k, RENORMALIZE=renormalize,
        BLOCK=triton.next_power_of_2(experts), K_BLOCK=triton.next_power_of_2(top_k), num_warps=1,
    )  # fmt: skip
    return shares, chosen
