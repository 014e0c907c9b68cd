"""What sampling takes and gives for each row of logits. `kernels/fusions/sampling.py` chooses the tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.kernels import fusions
from zoo.kernels.fusions.sampling import MOST_RANKED_WITHOUT_SORT
from zoo.sampling.settings import MAX_LOGPROBS, SamplingParams

_FEWEST_OFFSETS = 64


@dataclass(frozen=True)
class SamplerInput:
    """The inputs for sampling one row: its settings, its random number and its penalty marks."""

    settings: SamplingParams
    uniform: float = 1.0  # the random number, in (0, 1]
    marks: NDArray[np.uint8] | None = None  # for each id
    offsets: Mapping[int, float] | None = None  # to add to the logits of some ids, before all else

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
    offsets: int = 0  # for each row, padded to a few sizes so that recordings serve many steps

    @classmethod
    def of(cls, sampler_inputs: Sequence[SamplerInput], size: int) -> Self:
        drawing = [sampler_input.settings for sampler_input in sampler_inputs if sampler_input.settings.temperature]
        top_ks = [settings.top_k for settings in drawing if 0 < settings.top_k < size]
        needs_sort = any(settings.top_p < 1 and not 0 < settings.top_k < size for settings in drawing)
        if needs_sort or max(top_ks, default=0) > MOST_RANKED_WITHOUT_SORT:
            ranked = size
        else:
            ranked = min(size, MOST_RANKED_WITHOUT_SORT) if top_ks else 0
        marked = any(sampler_input.marks is not None for sampler_input in sampler_inputs)
        logprobs = any(sampler_input.settings.logprobs is not None for sampler_input in sampler_inputs)
        longest = max((len(row.offsets) for row in sampler_inputs if row.offsets is not None), default=None)
        offsets = 0 if longest is None else max(_FEWEST_OFFSETS, 1 << longest.bit_length())
        return cls(size, marked, bool(drawing), ranked, logprobs, offsets)

    def arrays(self, sampler_inputs: Sequence[SamplerInput]) -> tuple[NDArray[Any] | None, NDArray[Any] | None]:
        """The `numbers` and the `marks` that `sample` takes, or None for those that it does not need."""
        numbers = marks = None
        if self.draws or self.marked:
            numbers = np.array([row.numbers(self.size) for row in sampler_inputs], np.float64)
        if self.marked:
            blank = np.zeros(self.size, np.uint8)
            marks = np.stack([blank if row.marks is None else row.marks for row in sampler_inputs])
        return numbers, marks

    def offset_arrays(self, sampler_inputs: Sequence[SamplerInput]) -> tuple[NDArray[Any] | None, NDArray[Any] | None]:
        """The ids and the values of the `offsets` that `sample` takes. Padding adds 0 to id 0."""
        if not self.offsets:
            return None, None
        ids, values = (np.zeros((len(sampler_inputs), self.offsets), dtype) for dtype in (np.int64, np.float32))
        for index, row in enumerate(sampler_inputs):
            if row.offsets:
                ids[index, : len(row.offsets)] = list(row.offsets)
                values[index, : len(row.offsets)] = list(row.offsets.values())
        return ids, values


def sample(
    logits: Tensor, numbers: Tensor | None, marks: Tensor | None, mode: SamplerMode,
    *, offsets: Sequence[Tensor] = (), backend: str = "reference",
) -> list[Tensor]:  # fmt: skip
    """Samples tokens [R], with NOT_FINITE where the logits are not finite. Tensors for logprobs follow if asked for."""
    logits = logits[:, : mode.size]
    scores = logits.float().scatter_add(1, offsets[0], offsets[1]) if mode.offsets else logits
    tokens = fusions.choose_tokens.using(backend)(scores, numbers, marks, mode.draws, mode.ranked)
    return [tokens, *log_probabilities(logits, tokens.clamp(min=0))] if mode.logprobs else [tokens]


def log_probabilities(logits: Tensor, tokens: Tensor) -> list[Tensor]:
    """That of each row's token, those of its likeliest ids, and those ids."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    return [logprobs.gather(1, tokens[:, None])[:, 0], *logprobs.topk(min(MAX_LOGPROBS, logits.shape[1]))]


def read_sampled(results: Sequence[Tensor]) -> list[SampledToken]:
    """The results of `sample`, as a `SampledToken` for each row."""
    tokens, *rest = (tensor.tolist() for tensor in results)
    if not rest:
        return list(map(SampledToken, tokens))
    return [
        SampledToken(token, logprob, list(zip(ids, values, strict=True)))
        for token, logprob, values, ids in zip(tokens, *rest, strict=True)
    ]
