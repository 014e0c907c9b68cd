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
from zoo.sampling.grammar import Constraint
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
        self._settings, self._constraint = settings, constraint
        seed = settings.seed
        if seed is None and settings.temperature:
            seed = draw_seed()
        self._bans = bans
        self._prompt_length = len(prompt)
        self._tokens = list(prompt) if bans else []  # Only bans look back at them.
        # Drawn and kept without running Python, so that Ctrl-C in another call's step cannot lose one.
        self._random_numbers = map(max, iter(random.Random(str(seed)).random, None), itertools.repeat(math.ulp(1.0)))
        self._uniforms: list[float] = []
        self._marks = None
        if settings.repetition_penalty != 1 or settings.presence_penalty or constraint or bans:
            self._marks = np.zeros(size, np.uint8)
            self._marks[[token for token in prompt if token < size]] = SEEN

    def sampler_inputs(self, drafts: Sequence[int]) -> list[SamplerInput]:
        """Returns the inputs for the next token and for the one after each draft. A grammar allows no drafts."""
        uniforms = self.next_uniforms(1 + len(drafts))
        marks = self._marks
        if marks is not None and self._constraint:
            marks = marks | np.where(self._constraint.allowed()[: len(marks)], 0, FORBIDDEN).astype(np.uint8)
        sampler_inputs = [SamplerInput(self._settings, uniforms[0], self._with_bans(marks, ()))]
        for count, (token, uniform) in enumerate(zip(drafts, uniforms[1:], strict=True), 1):
            if marks is not None:
                marks = marks.copy()
                marks[token : token + 1] = SEEN | GENERATED
            sampler_inputs.append(SamplerInput(self._settings, uniform, self._with_bans(marks, drafts[:count])))
        return sampler_inputs

    @property
    def can_look_ahead(self) -> bool:
        """Whether the inputs for a token can be made before the one before it is known."""
        return not (self._constraint or self._bans)

    def input_after_next(self) -> SamplerInput:
        """Returns the input for the token after the next. The device has to add the next one's mark."""
        return SamplerInput(self._settings, self.next_uniforms(2)[1], self._marks)

    def next_uniforms(self, count: int) -> list[float]:
        """Returns the random numbers of the next `count` tokens."""
        self._uniforms += itertools.islice(self._random_numbers, max(0, count - len(self._uniforms)))
        return self._uniforms[:count]

    def accept(self, token: int) -> None:
        del self._uniforms[0]
        if self._marks is not None:
            self._marks[token] = SEEN | GENERATED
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
