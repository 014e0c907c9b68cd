"""Prompt lookup: if the text's last tokens occurred before, the tokens that followed them then are the draft."""

from collections.abc import Sequence

_GRAM = 3
_LONG_MATCH = 8
LENGTHS = (3, 7)  # of a draft, after a short match and after a long one


class NgramDrafter:
    """A wrong draft costs time, so each miss asks for a longer match before the next try, and a hit for a shorter."""

    def __init__(self) -> None:
        self._index_after: dict[tuple[int, ...], int] = {}  # where the token after each gram last stood
        self._indexed = _GRAM  # how many tokens have been entered there
        self._min_match = _GRAM + 1

    def draft(self, tokens: Sequence[int]) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._index_after[tuple(tokens[end - _GRAM : end])] = end
        self._indexed = max(_GRAM, len(tokens))
        if (start := self._index_after.get(tuple(tokens[-_GRAM:]))) is None:
            return []
        matched = _GRAM
        while matched < min(start, 2 * _LONG_MATCH) and tokens[start - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        if matched < self._min_match:
            return []
        period = len(tokens) - start  # A draft that reaches the end goes round again.
        return [tokens[start + i % period] for i in range(LENGTHS[matched >= _LONG_MATCH])]

    def learn(self, drafted: int, accepted: int) -> None:
        if drafted:
            self._min_match = (
                max(_GRAM, self._min_match - 2) if accepted > 1 else min(2 * _LONG_MATCH, self._min_match + 1)
            )
