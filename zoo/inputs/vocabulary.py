"""The tokenizer, and the difference between a template's control tokens and text that only looks like them."""

import re
import uuid
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from zoo.errors import CheckpointError, InputError, UnsupportedError
from zoo.inputs.byte_pairs import BYTE_OF_CHARACTER

# Marks a place where the text is tokenised in two halves. No user's text holds it, and no filter escapes it.
_SEAM = uuid.uuid4().hex
# These frame Qwen's turns and pictures, so they are control tokens also in files that do not flag them as special.
_QWEN_FRAME = re.compile(r"<\|(endoftext|im_start|im_end|(vision|image|video|audio)_(start|end|pad))\|>")
_LONG_TEXT = 100_000  # characters
# transformers needs tokenizers 0.x, and an environment without it gets 1.x, in which a tokenizer has to be compiled.
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")


class Vocabulary:
    def __init__(self, text: str, path: Path) -> None:
        """`text` is that of a tokenizer.json, and `path` the file to blame for it."""
        try:
            definition = tokenizers.Tokenizer.from_str(text)
            self._tokenizer = _without_truncation_or_padding(definition)
        except Exception as error:  # The library raises nothing narrower.
            if not _COMPILES and re.match(r'\s*{\s*"version":\s*"2', text):
                raise CheckpointError(
                    f"{path} was written by tokenizers 1.0 or newer, and {tokenizers.__version__} cannot read it; "
                    "upgrade tokenizers, or use the file that transformers saves"
                ) from error
            if "cannot load this tokenizer" in str(error):
                raise UnsupportedError(f'{path}: {error}; pip install "tokenizers<1" reads it') from error
            raise CheckpointError(f"{path} is not a tokenizer ({error}); download it again") from error
        # llguidance needs the bytes of every token. Where `bytes_of` cannot give them, it reads the file itself.
        self.source_unless_byte_level = None if isinstance(definition.decoder, tokenizers.decoders.ByteLevel) else text
        added = self._tokenizer.added_tokens if _COMPILES else self._tokenizer.get_added_tokens_decoder()
        self.size: int = max(self._tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
        self.added_tokens: dict[int, str] = {index: token.content for index, token in added.items()}
        self.frame_ids = frozenset(index for index, token in added.items() if _QWEN_FRAME.fullmatch(token.content))
        self.control_ids = self.frame_ids | {index for index, token in added.items() if token.special}

    def id_of(self, token: str | None) -> int | None:
        return None if token is None else self._tokenizer.token_to_id(token)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text is not valid Unicode near {text[error.start : error.end]!r}; use UTF-8"
            ) from error
        if len(text) > _LONG_TEXT and not _COMPILES:
            # Only the batch form lets other threads run, and it starts threads that a fork dislikes.
            return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def frame(self) -> list[list[int]]:
        """Returns the ids that the tokenizer adds before a text, and those that it adds after it."""
        return self._around(self.encode("a", add_special_tokens=True), "a")

    def frame_of_pair(self) -> list[list[int]]:
        """Returns the ids that the tokenizer adds before two texts, between them and after them."""
        encoding = self._tokenizer.encode(("a", "b")) if _COMPILES else self._tokenizer.encode("a", "b")
        return self._around(encoding.ids, "a", "b")

    def _around(self, ids: list[int], *texts: str) -> list[list[int]]:
        gaps = []
        for text_ids in map(self.encode, texts):
            start = ids.index(text_ids[0])
            gaps.append(ids[:start])
            ids = ids[start + len(text_ids) :]
        return [*gaps, ids]

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def bytes_of(self, token: int) -> bytes | None:
        """Returns a token's bytes, even if they are part of a character. None if the vocabulary is not byte-level."""
        if "\N{REPLACEMENT CHARACTER}" not in (text := self.decode([token], skip_special_tokens=False)):
            return text.encode()
        spelling = self._tokenizer.id_to_token(token) or ""
        is_byte_level = BYTE_OF_CHARACTER.keys() >= set(spelling)
        return bytes(BYTE_OF_CHARACTER[character] for character in spelling) if is_byte_level else None

    def as_text(self, value: Any) -> Any:
        return TextGuard([self.added_tokens[index] for index in self.control_ids]).apply(value)

    def encode_rendered(self, text: str) -> list[int]:
        """Encodes like `encode`, but tokens that a `TextGuard` has split are encoded as ordinary text."""
        return [token for piece in text.split(_SEAM) for token in self.encode(piece)]


class TextGuard:
    """Keeps some tokens from being recognised, by a seam after their first character."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._first_character = re.compile(f"(?={'|'.join(map(re.escape, sorted(tokens))) or '(?!)'}).", re.DOTALL)

    def apply(self, value: Any) -> Any:
        """Returns a copy of `value` with the seams in every string."""
        if isinstance(value, str):
            return self._first_character.sub(lambda match: match[0] + _SEAM, value)
        if isinstance(value, Mapping):
            return {self.apply(key): self.apply(item) for key, item in value.items()}
        return [self.apply(item) for item in value] if isinstance(value, (list, tuple)) else value


def _without_truncation_or_padding(definition: Any) -> Any:
    """Returns a tokenizer that is ready to encode. Training runs save their truncation and padding into the file."""
    if _COMPILES:
        definition.truncation = definition.padding = None
        return definition.compile()
    definition.no_truncation()
    definition.no_padding()
    return definition
