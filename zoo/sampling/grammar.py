"""Holding an answer to a JSON schema, with llguidance. Thinking before it is free."""

import functools
import itertools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.errors import InputError
from zoo.inputs.template import END_THINK
from zoo.inputs.vocabulary import Vocabulary

# Free white space would let a model pad for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class _TokenizerAdapter:
    """A vocabulary as llguidance takes it from any library. Its own reader knows only the files of tokenizers 0.x."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, eos_id: int) -> None:
        self._vocabulary, self.eos_token_id = vocabulary, eos_id
        self.tokens = [vocabulary.bytes_of(token) or b"" for token in range(vocabulary.size)]
        # Tags such as <think> and <tool_call> have a meaning for the reply, so no string of the answer may use them.
        tags = {index for index, text in vocabulary.added_tokens.items() if text[0] + text[-1] == "<>"}
        self.special_token_ids = sorted(tags | vocabulary.control_ids)
        self._special = re.compile("|".join(re.escape(vocabulary.added_tokens[i]) for i in self.special_token_ids))

    def __call__(self, text: str) -> list[int]:
        """Encodes a text that the grammar dictates. A tag in it is cut in two, so that it is spelled out as text."""
        cuts = [0, *(match.start() + 1 for match in self._special.finditer(text)), len(text)]
        return [token for start, end in itertools.pairwise(cuts) for token in self._vocabulary.encode(text[start:end])]


class Grammars:
    """Compiles JSON schemas for one vocabulary. Constructing it takes a second for a large one."""

    def __init__(self, vocabulary: Vocabulary, eos_ids: Collection[int]) -> None:
        import llguidance

        if not (usable_eos_ids := sorted(token for token in eos_ids if token < vocabulary.size)):
            raise InputError("json_schema needs a model that has an end token")
        self._vocabulary, self._eos_ids = vocabulary, usable_eos_ids
        tokens = vocabulary.source_unless_byte_level or llguidance.TokenizerWrapper(
            _TokenizerAdapter(vocabulary, usable_eos_ids[0])
        )
        self._tokenizer = llguidance.LLTokenizer(tokens, vocabulary.size, usable_eos_ids)

    def constraint(self, schema: Mapping[str, Any], thinking: bool) -> "Constraint":
        import llguidance

        try:
            text = json.dumps({**schema, "x-guidance": _SPACING}, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"json_schema is not JSON: {error}") from error
        gap = r'"\n\n"? ' if thinking else ""
        matcher = llguidance.LLMatcher(self._tokenizer, f"start: {gap}answer\nanswer: %json {text}", log_level=0)
        constraint = Constraint(matcher, self._vocabulary, self._eos_ids, thinking)
        constraint.check()
        return constraint


class Constraint:
    def __init__(self, matcher: Any, vocabulary: Vocabulary, eos_ids: list[int], thinking: bool) -> None:
        self._matcher = matcher
        self._vocab_size = vocabulary.size
        self._eos_ids = eos_ids
        self._thinking = thinking
        self._end_of_thinking = vocabulary.id_of(END_THINK)

    def allowed(self) -> NDArray[np.uint8]:
        """Returns a mask with 1 for each id that may come next."""
        if self._thinking:
            allowed = np.ones(self._vocab_size, np.uint8)
            allowed[self._eos_ids] = 0
            return allowed
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        self.check()
        return allowed

    def begin_with(self, tokens: list[int]) -> None:
        """Advances the grammar over the beginning of the answer, which is already in the prompt."""
        if tokens and not self._matcher.consume_tokens(tokens):
            raise InputError("the message that is continued is not the beginning of an answer that fits json_schema")

    def accept(self, token: int) -> None:
        if self._thinking:
            self._thinking = token != self._end_of_thinking
        elif token not in self._eos_ids:
            self._matcher.consume_token(token)

    def check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"json_schema cannot be followed: {self._matcher.get_error().partition(chr(10))[0]:.300}")


@functools.lru_cache(maxsize=256)
def matches_pattern(pattern: str, text: str) -> bool:
    """Whether a schema's regular expression is found in the text. False for one that llguidance cannot compile.

    Python's `re` can take exponential time, and one client's pattern would then stall every request.
    """
    import llguidance

    schema = json.dumps({"type": "string", "pattern": pattern})
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), f"start: %json {schema}", log_level=0)
    return matcher.consume_tokens(list(json.dumps(text, ensure_ascii=False).encode())) and matcher.is_accepting()
