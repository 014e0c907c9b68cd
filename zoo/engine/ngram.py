"""Drafts from the text itself: what followed the last time that it ended as it does now."""

from collections.abc import Sequence

_GRAM = 3
_LONG_MATCH = 8
LENGTHS = (3, 7)


class NgramDrafter:
    """A wrong draft costs time, so each miss asks for a longer match before the next try, and a hit for a shorter."""

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}  # where the token after each gram last stood
        self._indexed, self._wanted = _GRAM, _GRAM + 1

    def draft(self, tokens: Sequence[int]) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._after[tuple(tokens[end - _GRAM : end])] = end
        self._indexed = max(_GRAM, len(tokens))
        if (start := self._after.get(tuple(tokens[-_GRAM:]))) is None:
            return []
        matched = _GRAM
        while matched < min(start, 2 * _LONG_MATCH) and tokens[start - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        if matched < self._wanted:
            return []
        period = len(tokens) - start  # A draft that reaches the end goes round again.
        return [tokens[start + i % period] for i in range(LENGTHS[matched >= _LONG_MATCH])]

    def learn(self, drafted: int, accepted: int) -> None:
        if drafted:
            self._wanted = max(_GRAM, self._wanted - 2) if accepted > 1 else min(2 * _LONG_MATCH, self._wanted + 1)
