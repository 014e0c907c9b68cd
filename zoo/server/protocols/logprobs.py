"""Tokens and their log-probabilities, as OpenAI and vLLM write them."""

import functools
from collections.abc import Mapping
from typing import Any

from zoo.inputs.vocabulary import Vocabulary
from zoo.replies.as_json import finite
from zoo.replies.reply import Piece
from zoo.server.events import Scored


class TokenWriter:
    def __init__(self, vocabulary: Vocabulary, as_ids: bool = False) -> None:
        self._as_ids = as_ids
        self._spelling = functools.cache(functools.partial(_spelling, vocabulary))

    def text(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._spelling(token)[0]

    def characters(self, token: int) -> int:
        """Returns how many characters begin in the token."""
        text, values = self._spelling(token)
        return len(text) if values is None else sum(value & 0xC0 != 0x80 for value in values)

    def entry(self, scored: Scored) -> dict[str, Any]:
        """Returns an item of a chat's or a response's `logprobs`."""
        likeliest = [self._item(*item) for item in scored.top.items()]
        return self._item(scored.token, scored.logprob) | {"top_logprobs": likeliest}

    def _item(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self.text(token), "logprob": finite(logprob), "bytes": self._spelling(token)[1]}

    def by_text(self, scored: Scored) -> dict[str, float]:
        """Returns an item of a completion's `top_logprobs`, which always has the token that stands there."""
        return {self.text(token): finite(logprob) for token, logprob in _with_chosen(scored).items()}

    def of_prompt(self, first: Piece) -> list[dict[str, Any] | None]:
        """Returns vLLM's `prompt_logprobs`. The rank is known only for the likeliest tokens."""

        def place(scored: Scored) -> dict[str, Any]:
            return {
                str(token): {
                    "logprob": finite(logprob),
                    "rank": rank if token in scored.top else None,
                    "decoded_token": self.text(token),
                }
                for rank, (token, logprob) in enumerate(_with_chosen(scored).items(), 1)
            }

        return [None, *map(place, prompt_scores(first))]


def prompt_scores(first: Piece) -> list[Scored]:
    """Returns those of the prompt's tokens from the second on, given a reply's first piece."""
    places = zip(first.prompt_token_ids, first.prompt_logprobs or (), first.prompt_top_logprobs or (), strict=False)
    return [Scored(token, logprob, top or {}) for token, logprob, top in places if logprob is not None]


def _with_chosen(scored: Scored) -> Mapping[int, float]:
    return {**scored.top, scored.token: scored.logprob}


def _spelling(vocabulary: Vocabulary, token: int) -> tuple[str, list[int] | None]:
    """Returns a token's text and its bytes. A part of a character is spelled by its bytes, so that no two are alike."""
    if (values := vocabulary.bytes_of(token)) is None:
        return vocabulary.decode([token], skip_special_tokens=False), None
    try:
        return values.decode(), list(values)
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{value:02x}" for value in values), list(values)
