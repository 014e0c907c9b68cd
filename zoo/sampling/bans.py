"""Tokens that a checkpoint's generation config or `min_tokens` forbids, always or at some places of a reply."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from zoo.fields import Fields


@dataclass(frozen=True)
class Bans:
    """The tokens that may not be sampled. The fields have transformers' names and meanings."""

    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    min_length: int = 0  # of the prompt and the reply together
    eos_ids: tuple[int, ...] = ()

    @classmethod
    def read(cls, fields: Fields) -> Self | None:
        """Returns the bans in a generation config, or None if it forbids nothing."""
        words = fields.values.get("bad_words_ids") or []
        if not isinstance(words, list) or not all(isinstance(word, list) and word for word in words):
            fields.refuse("bad_words_ids", "a list of lists of token ids")
        bans = cls(
            fields.integers("suppress_tokens"),
            fields.integers("begin_suppress_tokens"),
            tuple(Fields({"bad_words_ids": word}, fields.where).integers("bad_words_ids") for word in words),
            fields.integer("no_repeat_ngram_size", 0, least=0),
            fields.integer("min_new_tokens", 0, least=0),
            0 if "min_new_tokens" in fields else fields.integer("min_length", 0, least=0),
        )
        return None if bans == cls() else bans

    def with_end_tokens(self, eos_ids: Collection[int]) -> Self:
        """Returns a copy that knows the EOS ids. One of them alone is no bad word, so that a reply can still end."""
        words = tuple(word for word in self.bad_words_ids if len(word) > 1 or word[0] not in eos_ids)
        return replace(self, bad_words_ids=words, eos_ids=tuple(eos_ids))

    def after(self, tokens: Sequence[int], generated: int) -> list[int]:
        """Returns the ids that may not follow `tokens`, of which the last `generated` are the reply so far."""
        banned = list(self.suppress_tokens)
        if not generated:
            banned += self.begin_suppress_tokens
        if generated < self.min_new_tokens or len(tokens) < self.min_length:
            banned += self.eos_ids
        banned += [word[-1] for word in self.bad_words_ids if tuple(tokens[len(tokens) + 1 - len(word) :]) == word[:-1]]
        if 0 < (size := self.no_repeat_ngram_size) <= len(tokens):
            ids = np.array(tokens)
            ngrams = np.lib.stride_tricks.sliding_window_view(ids, size)
            banned += ngrams[(ngrams[:, :-1] == ids[len(ids) + 1 - size :]).all(1), -1].tolist()
        return banned
