"""Sampling a token for each row of logits, on the device, in tensors of fixed shape and with no state.

A row's settings and its random number are inputs. Filters only set a threshold, and the draw runs over the vocabulary
in its own order, so a row's token does not depend on what the other rows need.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.sampling.settings import MAX_LOGPROBS, SamplingParams

NOT_FINITE = -1
SEEN, GENERATED, FORBIDDEN = 1, 2, 4  # The bits of a mark.
_MAX_TOPK_WITHOUT_SORT = 64


@dataclass(frozen=True)
class SamplerInput:
    """The inputs for sampling one row: its settings, its random number and its penalty marks."""

    settings: SamplingParams
    uniform: float = 1.0  # the random number, in (0, 1]
    marks: NDArray[np.uint8] | None = None  # for each id

    def numbers(self, size: int) -> list[float]:
        """Returns this row of the `numbers` that `sample` takes."""
        settings = self.settings
        top_k = settings.top_k if 0 < settings.top_k < size else size
        # Products and quotients of these must stay within fp32.
        top_p, repetition = max(settings.top_p, 1e-30), min(max(settings.repetition_penalty, 1e-30), 1e30)
        presence = min(max(settings.presence_penalty, -1e30), 1e30)
        return [min(settings.temperature, 1e30), top_k, top_p, settings.min_p, presence, repetition, self.uniform]


class SampledToken(NamedTuple):
    token: int
    logprob: float = 0.0
    top: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True)
class SamplerMode:
    """The sampling work that a batch needs. Only the first `size` ids can be chosen."""

    size: int
    marked: bool
    draws: bool
    ranked: int  # how many of the likeliest ids the filters look at
    logprobs: bool

    @classmethod
    def of(cls, sampler_inputs: Sequence[SamplerInput], size: int) -> Self:
        drawing = [sampler_input.settings for sampler_input in sampler_inputs if sampler_input.settings.temperature]
        top_ks = [settings.top_k for settings in drawing if 0 < settings.top_k < size]
        needs_sort = any(settings.top_p < 1 and not 0 < settings.top_k < size for settings in drawing)
        if needs_sort or max(top_ks, default=0) > _MAX_TOPK_WITHOUT_SORT:
            ranked = size
        else:
            ranked = min(size, _MAX_TOPK_WITHOUT_SORT) if top_ks else 0
        marked = any(sampler_input.marks is not None for sampler_input in sampler_inputs)
        logprobs = any(sampler_input.settings.logprobs is not None for sampler_input in sampler_inputs)
        return cls(size, marked, bool(drawing), ranked, logprobs)


def sample(logits: Tensor, numbers: Tensor | None, marks: Tensor | None, mode: SamplerMode) -> list[Tensor]:
    """Samples tokens [R], with NOT_FINITE where the logits are not finite. Tensors for logprobs follow if asked for."""
    raw = scores = logits[:, : mode.size].float()
    if numbers is not None:  # Marks and draws need them.
        temperature, top_k, top_p, min_p, presence, repetition, _ = numbers.float().split(1, dim=1)
    if marks is not None:
        penalised = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where((marks & SEEN).bool(), penalised, scores) - presence * (marks & GENERATED).bool()
        scores = scores.masked_fill((marks & FORBIDDEN).bool(), -math.inf)
    peak, tokens = scores.max(1, keepdim=True)  # The maximum is NaN if any logit is. Some may be -inf.
    if mode.draws and numbers is not None:
        safe_temperature = temperature.clamp(min=1e-30)
        weights = ((scores - peak) / safe_temperature).exp()  # The likeliest token has 1.
        kept = weights >= min_p
        if mode.ranked:
            top = scores.topk(mode.ranked).values if mode.ranked < mode.size else scores.sort(descending=True).values
            within = torch.arange(mode.ranked, device=top.device) < top_k
            shares = ((top - peak) / safe_temperature).exp() * within
            cumulative = shares.cumsum(1, dtype=torch.float64)
            within &= (cumulative - shares < top_p * cumulative[:, -1:]) | (top_p == 1)
            threshold = top.masked_fill(~within, math.inf).amin(1, keepdim=True)
            kept &= (scores >= threshold) | ((top_k == mode.size) & (top_p == 1))
        cumulative = (weights * kept).cumsum(1, dtype=torch.float64)
        drawn = torch.searchsorted(cumulative, cumulative[:, -1:] * numbers[:, -1:]).clamp(max=mode.size - 1)
        tokens = torch.where(temperature > 0, drawn, tokens)
    results = [torch.where(peak.abs() < math.inf, tokens, NOT_FINITE)[:, 0]]
    if mode.logprobs:
        logprobs = raw.log_softmax(1)
        results += logprobs.gather(1, tokens)[:, 0], *logprobs.topk(min(MAX_LOGPROBS, mode.size))
    return results


def read_sampled(results: Sequence[Tensor]) -> list[SampledToken]:
    """Copies the results of `sample` to the host, which waits for the device."""
    tokens, *rest = (tensor.tolist() for tensor in results)
    if not rest:
        return list(map(SampledToken, tokens))
    return [
        SampledToken(token, logprob, list(zip(ids, values, strict=True)))
        for token, logprob, values, ids in zip(tokens, *rest, strict=True)
    ]
