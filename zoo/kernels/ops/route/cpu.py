"""Softmax, top-k and renormalisation of logits [T, E]. One program owns `_ROWS` tokens."""

import math

import torch
from torch import Tensor

from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import LANES, Pointer, at, exp, fill, load, store, total

_ROWS = 32


@kernel
def _route(
    program: int,
    logits: Pointer,
    shares: Pointer,
    chosen: Pointer,
    rows: int,
    experts: int,
    top_k: int,
    renormalize: int,
) -> None:
    for row in range(program * _ROWS, min(rows, (program + 1) * _ROWS)):
        own, best, ids = at(logits, row * experts), at(shares, row * top_k), at(chosen, row * top_k)
        for expert in range(experts):  # An insertion sort into k places, which most experts never enter.
            place = min(expert, top_k)
            while place > 0 and own[expert] > best[place - 1]:
                if place < top_k:
                    best[place], ids[place] = best[place - 1], ids[place - 1]
                place -= 1
            if place < top_k:
                best[place], ids[place] = own[expert], expert

        peak, sums, whole = best[0], fill(0.0), experts // LANES * LANES
        for i in range(0, whole, LANES):
            sums += exp(load(own, i, LANES) - peak)
        everyone, kept = total(sums), 0.0
        for i in range(whole, experts):
            everyone += math.exp(own[i] - peak)
        for i in range(top_k):
            best[i] = math.exp(best[i] - peak) / everyone
            kept += best[i]
        if renormalize:
            for i in range(0, top_k, LANES):
                store(best, i, load(best, i, top_k - i) / kept, top_k - i)


def route(logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    logits = fp32(logits).contiguous()
    rows, experts = logits.shape
    shares, chosen = logits.new_empty(rows, top_k), logits.new_empty(rows, top_k, dtype=torch.int32)
    _route[math.ceil(rows / _ROWS)](logits, shares, chosen, rows, experts, top_k, bool(renormalize))
    return shares, chosen
