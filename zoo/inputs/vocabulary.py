"""tokenizer.json, and the difference between a template's control tokens and text that only looks like them."""

import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from zoo.errors import CheckpointError, InputError
from zoo.fields import read_text

# Marks a place where the text is tokenised in two halves. No user's text holds it, and no filter escapes it.
_SEAM = uuid.uuid4().hex
_LONG = 100_000  # characters

# A vocabulary of bytes spells the visible ones of Latin-1 as themselves, and the others from U+0100 on.
_HIDDEN = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTES = {chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte): byte for byte in range(256)}


class Vocabulary:
    def __init__(self, path: Path) -> None:
        text = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise CheckpointError(f"{path} is not a tokenizer ({error}); download it again") from error
        self._tokenizer.no_truncation()  # Training runs save theirs into the file.
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.size: int = max(self._tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
        self.control_ids = frozenset(index for index, token in added.items() if token.special)
        self._control = re.compile("|".join(re.escape(added[index].content) for index in self.control_ids) or "(?!)")

    def as_json(self) -> str:
        return self._tokenizer.to_str()

    def id_of(self, token: str | None) -> int | None:
        return None if token is None else self._tokenizer.token_to_id(token)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text is not valid Unicode near {text[error.start : error.end]!r}; use UTF-8"
            ) from error
        if len(text) > _LONG:  # Only the batch form lets other threads run, and it starts threads that a fork dislikes.
            return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def bytes_of(self, token: int) -> bytes | None:
        """Also of a token that is part of a character. None if the vocabulary is not one of bytes."""
        if "\N{REPLACEMENT CHARACTER}" not in (text := self.decode([token], skip_special_tokens=False)):
            return text.encode()
        spelling = self._tokenizer.id_to_token(token) or ""
        return bytes(map(_BYTES.__getitem__, spelling)) if _BYTES.keys() >= set(spelling) else None

    def as_text(self, value: Any) -> Any:
        """A copy of `value` in which no string can become a control token, once `encode_rendered` reads it."""
        if isinstance(value, str):
            return self._control.sub(lambda match: match[0][0] + _SEAM + match[0][1:], value)
        if isinstance(value, Mapping):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        return [self.as_text(item) for item in value] if isinstance(value, (list, tuple)) else value

    def encode_rendered(self, text: str) -> list[int]:
        return [token for piece in text.split(_SEAM) for token in self.encode(piece)]
