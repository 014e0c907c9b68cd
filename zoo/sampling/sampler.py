"""One request's side of sampling, on the host: its random numbers, its penalties, its bans and its grammar."""

import itertools
import math
import random
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from zoo.sampling.bans import Bans
from zoo.sampling.choose import FORBIDDEN, GENERATED, SEEN, Choice
from zoo.sampling.grammar import Constraint
from zoo.sampling.settings import Sampling


def draw_seed() -> int:
    """Returns a seed from PyTorch's generator, for a request that samples and has none."""
    return int(torch.randint(2**62, (), device="cpu"))


class Sampler:
    """One request's sampling state. Token n always gets random number n, whatever the batch and the drafts."""

    def __init__(
        self,
        settings: Sampling,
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
        self._rolls: list[float] = []
        self._marks = None
        if settings.repetition_penalty != 1 or settings.presence_penalty or constraint or bans:
            self._marks = np.zeros(size, np.uint8)
            self._marks[[token for token in prompt if token < size]] = SEEN

    def choices(self, drafts: Sequence[int]) -> list[Choice]:
        """Returns the inputs for the next token and for the one after each draft. A grammar allows no drafts."""
        self._rolls += itertools.islice(self._random_numbers, max(0, 1 + len(drafts) - len(self._rolls)))
        marks = self._marks
        if marks is not None and self._constraint:
            marks = marks | np.where(self._constraint.allowed()[: len(marks)], 0, FORBIDDEN).astype(np.uint8)
        choices = [Choice(self._settings, self._rolls[0], self._with_bans(marks, ()))]
        for count, (token, roll) in enumerate(zip(drafts, self._rolls[1:], strict=False), 1):
            if marks is not None:
                marks = marks.copy()
                marks[token : token + 1] = SEEN | GENERATED
            choices.append(Choice(self._settings, roll, self._with_bans(marks, drafts[:count])))
        return choices

    def accept(self, token: int) -> None:
        del self._rolls[0]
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
