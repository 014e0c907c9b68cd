"""Choosing a token for each row of logits, in tensors of fixed shape and with no state.

A row's settings and its random number are inputs. Filters only set a threshold, and the draw runs over the vocabulary
in its own order, so a row's token does not depend on what the other rows need.
"""

import math

import torch
from torch import Tensor

NOT_FINITE = -1
SEEN, GENERATED, FORBIDDEN = 1, 2, 4  # The bits of a mark.
MOST_RANKED_WITHOUT_SORT = 64


def choose_tokens(logits: Tensor, numbers: Tensor | None, marks: Tensor | None, draws: bool, ranked: int) -> Tensor:
    """int64 [R] from logits [R, V], with NOT_FINITE where they are not finite.

    `numbers` is fp64 [R, 7]: temperature, top_k, top_p, min_p, the presence and repetition penalties, and a random
    number in (0, 1]. `marks` is uint8 [R, V]. Unless some row `draws`, all take their likeliest token. top_k and top_p
    look at the `ranked` likeliest.
    """
    scores = penalised(logits, numbers, marks)
    size = scores.shape[1]
    peak, tokens = scores.max(1, keepdim=True)  # The maximum is NaN if any logit is. Some may be -inf.
    if draws and numbers is not None:
        temperature, _, _, min_p, *_ = numbers.float().split(1, dim=1)
        weights = ((scores - peak) / temperature.clamp(min=1e-30)).exp()  # The likeliest token has 1.
        kept = weights >= min_p
        if ranked:
            kept &= scores >= thresholds(scores, numbers, ranked)
        cumulative = (weights * kept).cumsum(1, dtype=torch.float64)
        drawn = torch.searchsorted(cumulative, cumulative[:, -1:] * numbers[:, -1:]).clamp(max=size - 1)
        tokens = torch.where(temperature > 0, drawn, tokens)
    return torch.where(peak.abs() < math.inf, tokens, NOT_FINITE)[:, 0]


def penalised(logits: Tensor, numbers: Tensor | None, marks: Tensor | None) -> Tensor:
    scores = logits.float()
    if marks is None or numbers is None:
        return scores
    presence, repetition = numbers[:, 4:6].float().split(1, dim=1)
    repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
    scores = torch.where((marks & SEEN).bool(), repeated, scores) - presence * (marks & GENERATED).bool()
    return scores.masked_fill((marks & FORBIDDEN).bool(), -math.inf)


def thresholds(scores: Tensor, numbers: Tensor, ranked: int) -> Tensor:
    """[R, 1]: the least score that top_k and top_p keep."""
    temperature, top_k, top_p = numbers[:, :3].float().split(1, dim=1)
    size = scores.shape[1]
    top = scores.topk(ranked).values if ranked < size else scores.sort(descending=True).values
    within = torch.arange(ranked, device=top.device) < top_k
    shares = ((top - top[:, :1]) / temperature.clamp(min=1e-30)).exp() * within
    cumulative = shares.cumsum(1, dtype=torch.float64)
    within &= (cumulative - shares < top_p * cumulative[:, -1:]) | (top_p == 1)
    least = top.masked_fill(~within, math.inf).amin(1, keepdim=True)
    return least.masked_fill((top_k == size) & (top_p == 1), -math.inf)
