"""Which tokens may come next: the thinking is free until its budget is spent, and a grammar may hold the answer."""

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.sampling.grammar import Matcher

Mask = NDArray[np.uint8]  # 1 for each id that is allowed


class Phase(enum.Enum):
    MAY_THINK = enum.auto()  # The reply's first token decides.
    THINKING = enum.auto()
    ANSWER = enum.auto()


@dataclass(frozen=True)
class ThinkingBlock:
    opening: int
    closing: Sequence[int]  # the tokens that are forced once the budget is spent; the last is the tag
    budget: int | None


class _Place(NamedTuple):
    phase: Phase
    thought: int = 0  # tokens so far


class Constraint:
    def __init__(
        self, matcher: Matcher | None, block: ThinkingBlock | None, phase: Phase, size: int, eos_ids: Collection[int]
    ) -> None:
        """`block` is None for a model that cannot think."""
        self._matcher, self._block, self._size = matcher, block, size
        self._eos_ids = [token for token in eos_ids if token < size]
        self._place = _Place(phase if block else Phase.ANSWER)

    def allowed(self, drafts: Sequence[int]) -> list[Mask | None]:
        """Returns the mask for the next token and for the one after each draft. None allows every token."""
        place, answer = self._place, list[int]()
        masks = [self._mask(place, answer)]
        for token in drafts:
            if token in self._eos_ids or (masks[-1] is not None and not masks[-1][token : token + 1].any()):
                break  # Nothing that is sampled after this draft will be used.
            answer += [token] * self._is_of_answer(place, token)
            place = self._after(place, token)
            masks.append(self._mask(place, answer))
        return masks + masks[-1:] * (1 + len(drafts) - len(masks))

    def accept(self, token: int) -> None:
        if self._matcher and self._is_of_answer(self._place, token) and token not in self._eos_ids:
            self._matcher.accept(token)
        self._place = self._after(self._place, token)

    def _is_of_answer(self, place: _Place, token: int) -> bool:
        return place.phase != Phase.THINKING and self._after(place, token).phase == Phase.ANSWER

    def _after(self, place: _Place, token: int) -> _Place:
        if self._block and place.phase == Phase.MAY_THINK and token == self._block.opening:
            return _Place(Phase.THINKING)
        if self._block and place.phase == Phase.THINKING and token != self._block.closing[-1]:
            return _Place(Phase.THINKING, place.thought + 1)
        return _Place(Phase.ANSWER)

    def _mask(self, place: _Place, drafted: Sequence[int]) -> Mask | None:
        block = self._block
        if block and place.phase == Phase.THINKING and block.budget is not None and place.thought >= block.budget:
            mask = np.zeros(self._size, np.uint8)
            mask[block.closing[place.thought - block.budget]] = 1
            return mask
        if self._matcher is None:
            return None
        if place.phase == Phase.THINKING:
            mask = np.ones(self._size, np.uint8)
            mask[self._eos_ids] = 0
            return mask
        mask = self._matcher.allowed_after(drafted)
        if block and place.phase == Phase.MAY_THINK:
            mask[block.opening] = 1
        return mask
