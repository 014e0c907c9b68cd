"""One request's side of sampling, on the host: its random numbers, its penalties, its bans and its grammar."""

import itertools
import math
import random
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from zoo.kernels.fusions.sampling import FORBIDDEN, GENERATED, SEEN
from zoo.sampling.bans import Bans
from zoo.sampling.constraint import Constraint
from zoo.sampling.sample import SamplerInput
from zoo.sampling.settings import SamplingParams


def draw_seed() -> int:
    """Returns a seed from PyTorch's generator, for a request that samples and has none."""
    return int(torch.randint(2**62, (), device="cpu"))


class Sampler:
    """One request's sampling state. Token n always gets random number n, whatever the batch and the drafts."""

    def __init__(
        self,
        settings: SamplingParams,
        prompt: Sequence[int],
        size: int,
        constraint: Constraint | None,
        bans: Bans | None = None,
    ) -> None:
        self._settings, self._constraint, self._size = settings, constraint, size
        seed = settings.seed
        if seed is None and settings.temperature:
            seed = draw_seed()
        self._bans = bans
        self._prompt_length = len(prompt)
        self._tokens = list(prompt) if bans else []  # Only bans look back at them.
        # Drawn and kept without running Python, so that Ctrl-C in another call's step cannot lose one.
        self._random_numbers = map(max, iter(random.Random(str(seed)).random, None), itertools.repeat(math.ulp(1.0)))
        self._uniforms: list[float] = []
        self._offsets = dict(settings.logit_bias or {}) if settings.logit_bias or settings.frequency_penalty else None
        self._marks = None
        if settings.repetition_penalty != 1 or settings.presence_penalty or constraint or bans:
            self._marks = np.zeros(size, np.uint8)
            self._marks[[token for token in prompt if token < size]] = SEEN

    def sampler_inputs(self, drafts: Sequence[int]) -> list[SamplerInput]:
        """Returns the inputs for the next token and for the one after each draft."""
        masks = self._constraint.allowed(drafts) if self._constraint else [None] * (1 + len(drafts))
        marks, offsets, sampler_inputs = self._marks, self._offsets, []
        for count, (uniform, mask) in enumerate(zip(self.next_uniforms(len(masks)), masks, strict=True)):
            if count and marks is not None:
                marks = marks.copy()
                marks[drafts[count - 1] : drafts[count - 1] + 1] = SEEN | GENERATED
            if count and offsets is not None and drafts[count - 1] < self._size:
                offsets = self._penalised(dict(offsets), drafts[count - 1])
            within = marks if marks is None or mask is None else marks | (mask[: len(marks)] ^ 1) * np.uint8(FORBIDDEN)
            sampler_inputs.append(
                SamplerInput(self._settings, uniform, self._with_bans(within, drafts[:count]), offsets)
            )
        return sampler_inputs

    def _penalised(self, offsets: dict[int, float], token: int) -> dict[int, float]:
        if self._settings.frequency_penalty:
            offsets[token] = offsets.get(token, 0.0) - self._settings.frequency_penalty
        return offsets

    @property
    def can_look_ahead(self) -> bool:
        """Whether the inputs for a token can be made before the one before it is known."""
        return not (self._constraint or self._bans or self._settings.frequency_penalty)

    def input_after_next(self) -> SamplerInput:
        """Returns the input for the token after the next. The device has to add the next one's mark."""
        return SamplerInput(self._settings, self.next_uniforms(2)[1], self._marks, self._offsets)

    def next_uniforms(self, count: int) -> list[float]:
        """Returns the random numbers of the next `count` tokens."""
        self._uniforms += itertools.islice(self._random_numbers, max(0, count - len(self._uniforms)))
        return self._uniforms[:count]

    def accept(self, token: int) -> None:
        del self._uniforms[0]
        if self._marks is not None:
            self._marks[token] = SEEN | GENERATED
        if self._offsets is not None:
            self._penalised(self._offsets, token)
        if self._constraint:
            self._constraint.accept(token)
        if self._bans:
            self._tokens.append(token)

    def _with_bans(self, marks: NDArray[np.uint8] | None, drafts: Sequence[int]) -> NDArray[np.uint8] | None:
        """Adds the bans to `marks`, unless they would leave no token, as when a grammar allows only one."""
        if marks is None or self._bans is None:
            return marks
        tokens = [*self._tokens, *drafts] if drafts else self._tokens
        banned = self._bans.after(tokens, len(tokens) - self._prompt_length)
        stricter = marks.copy()
        stricter[[token for token in banned if token < len(marks)]] |= FORBIDDEN
        return marks if (stricter & FORBIDDEN).all() else stricter
