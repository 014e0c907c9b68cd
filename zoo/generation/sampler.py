"""Choose one request's next token on the device, without waiting for it."""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.generation.options import Sampling

NOT_FINITE = -1


class Sampler:
    """Penalties, then temperature, top-k, top-p and min-p. Only the first `size` ids can be chosen."""

    def __init__(self, settings: Sampling, prompt: Sequence[int], size: int, device: torch.device) -> None:
        self._settings, self._size = settings, size
        # Drawn on the host, one number a token, so a seed means the same in any batch and on any device.
        seed = settings.seed
        if seed is None and settings.temperature:
            seed = int(torch.randint(2**62, (), device="cpu"))
        self._random = random.Random(str(seed))
        self._seen = self._generated = None
        if settings.repetition_penalty != 1:
            ids = torch.tensor([token for token in prompt if token < size], dtype=torch.int64, device=device)
            self._seen = torch.zeros(size, dtype=torch.bool, device=device).index_fill_(0, ids, True)
        if settings.presence_penalty:
            self._generated = torch.zeros(size, dtype=torch.bool, device=device)

    def roll(self) -> float:
        """The random number for the next token. It is an input of the step, so that a captured step could take it."""
        return max(self._random.random(), math.ulp(1.0))

    def choose(self, logits: Tensor, roll: Tensor) -> Tensor:
        """Logits [vocabulary] and a `roll` to a token [1], or to NOT_FINITE."""
        scores = logits.narrow(0, 0, self._size).float()
        finite = scores.amax().isfinite()  # The maximum is NaN if any logit is. Some may be -inf.
        if self._seen is not None:
            penalty = self._settings.repetition_penalty
            scores = torch.where(self._seen, torch.where(scores > 0, scores / penalty, scores * penalty), scores)
        if self._generated is not None:
            scores = scores - self._settings.presence_penalty * self._generated
        token = self._draw(scores, roll) if self._settings.temperature else scores.argmax(0, keepdim=True)
        for marks in (self._seen, self._generated):
            if marks is not None:
                marks.index_fill_(0, token, True)
        return torch.where(finite, token, NOT_FINITE)

    def _draw(self, scores: Tensor, roll: Tensor) -> Tensor:
        settings, ids = self._settings, None
        if 0 < settings.top_k < self._size:
            scores, ids = scores.topk(settings.top_k)
        elif settings.top_p < 1:
            scores, ids = scores.sort(descending=True)
        weights = ((scores - scores.amax()) / max(settings.temperature, 1e-30)).exp()  # The likeliest token has 1.
        if settings.top_p < 1:
            weights = weights * (weights.cumsum(0) - weights < settings.top_p * weights.sum())
        if settings.min_p:
            weights = weights * (weights >= settings.min_p)
        running = weights.cumsum(0, dtype=torch.float64)
        index = (running < running.amax() * roll).sum(0, keepdim=True)
        return index if ids is None else ids.gather(0, index)
