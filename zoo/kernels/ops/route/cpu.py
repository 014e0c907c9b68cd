"""topk_weights, topk_ids = top_k(softmax(logits)), with the weights scaled to sum to 1 if `renormalize`.

logits is [T, E], and both results are [T, top_k], likeliest first. One program owns `_ROWS` tokens.
"""

import math

import torch
from torch import Tensor

from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import LANES, Pointer, at, exp, fill, load, store, total

_ROWS = 32


@kernel
def _route(
    program: int, logits: Pointer, topk_weights: Pointer, topk_ids: Pointer,
    rows: int, experts: int, top_k: int, renormalize: int,
) -> None:  # fmt: skip
    for row in range(program * _ROWS, min(rows, (program + 1) * _ROWS)):
        scores = at(logits, row * experts)
        best = at(topk_weights, row * top_k)  # Holds the largest logits until their probabilities overwrite them.
        ids = at(topk_ids, row * top_k)
        for expert in range(experts):  # An insertion sort, which rejects most experts with one comparison.
            rank = min(expert, top_k)
            while rank > 0 and scores[expert] > best[rank - 1]:
                if rank < top_k:
                    best[rank], ids[rank] = best[rank - 1], ids[rank - 1]
                rank -= 1
            if rank < top_k:
                best[rank], ids[rank] = scores[expert], expert

        row_max = best[0]
        sums = fill(0.0)
        vector_end = experts // LANES * LANES  # A partial load pads with 0, and exp would count those lanes.
        for i in range(0, vector_end, LANES):
            sums += exp(load(scores, i, LANES) - row_max)
        row_sum = total(sums)
        topk_sum = 0.0
        for i in range(vector_end, experts):
            row_sum += math.exp(scores[i] - row_max)
        for i in range(top_k):
            best[i] = math.exp(best[i] - row_max) / row_sum
            topk_sum += best[i]
        if renormalize:
            for i in range(0, top_k, LANES):
                store(best, i, load(best, i, top_k - i) / topk_sum, top_k - i)


def route(logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    logits = fp32(logits).contiguous()
    rows, experts = logits.shape
    topk_weights = logits.new_empty(rows, top_k)
    topk_ids = logits.new_empty(rows, top_k, dtype=torch.int32)
    _route[math.ceil(rows / _ROWS)](logits, topk_weights, topk_ids, rows, experts, top_k, bool(renormalize))
    return topk_weights, topk_ids
