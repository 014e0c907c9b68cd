"""Grammars in llguidance's syntax: their rules, and the tokens that they allow next."""

import functools
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.errors import InputError
from zoo.inputs.vocabulary import Vocabulary

_JSON_OPTIONS = {
    "whitespace_flexible": False,  # Free white space would let a model pad for ever.
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,  # A keyword or a format that no grammar can follow is not enforced.
    "coerce_one_of": True,
}
_VERSIONED_UUIDS = tuple(f"uuid{version}" for version in range(1, 9))
ENFORCED_FORMATS = (
    "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid", *_VERSIONED_UUIDS,
)  # fmt: skip


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(name: str, schema: Mapping[str, Any]) -> str:
    try:
        text = json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, allow_nan=False)
        return f"{name}: %json {json.dumps(json.loads(text, object_hook=_with_uuid_pattern))}"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"it is not JSON ({error})") from error


def _with_uuid_pattern(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance knows the format "uuid", but not pydantic's names for its versions."""
    if schema.get("type") != "string" or schema.get("format") not in _VERSIONED_UUIDS:
        return schema
    digit, version = "[0-9a-f]", schema["format"][-1]
    return {"pattern": f"^{digit}{{8}}-{digit}{{4}}-{version}{digit}{{3}}-[89ab]{digit}{{3}}-{digit}{{12}}$", **schema}


def regex_rule(name: str, pattern: str) -> str:
    import llguidance

    return f"{name}: /{llguidance.regex_to_lark(pattern) or '(?:)'}/"


def choices_rule(name: str, choices: Sequence[str]) -> str:
    return f"{name}: {name.upper()}\n{name.upper()}: {' | '.join(map(literal, choices))}"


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
    """Compiles grammars for one vocabulary. Constructing it takes a second for a large one."""

    def __init__(self, vocabulary: Vocabulary, eos_ids: Collection[int]) -> None:
        import llguidance

        if not (usable_eos_ids := sorted(token for token in eos_ids if token < vocabulary.size)):
            raise InputError("json_schema, regex, choices and forced calls need a model that has an end token")
        self._vocabulary = vocabulary
        tokens = vocabulary.source_unless_byte_level or llguidance.TokenizerWrapper(
            _TokenizerAdapter(vocabulary, usable_eos_ids[0])
        )
        self._tokenizer = llguidance.LLTokenizer(tokens, vocabulary.size, usable_eos_ids)

    def tag(self, text: str) -> str:
        """Returns a tag as a rule has to name it: by its id if it is a special token, and otherwise by its text."""
        token = self._vocabulary.id_of(text)
        return f"<[{token}]>" if token is not None and self._tokenizer.is_special_token(token) else literal(text)

    def check(self, rules: Sequence[str]) -> None:
        """Raises with the reason if the rules make no grammar."""
        import llguidance

        if problem := llguidance.LLMatcher.validate_grammar(_joined(rules), self._tokenizer):
            raise InputError(_summary(problem))

    def matcher(self, rules: Sequence[str], subject: str) -> "Matcher":
        """`subject` is the option that errors are about."""
        import llguidance

        return Matcher(llguidance.LLMatcher(self._tokenizer, _joined(rules), log_level=0), subject)


def _joined(rules: Sequence[str]) -> str:
    grammar = "\n".join(rules)
    try:
        grammar.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{grammar[error.start : error.end]!r} is not valid Unicode; use UTF-8") from error
    return grammar


def _summary(problem: str) -> str:
    """Returns llguidance's reason on one line, without its quotation of the grammar."""
    lines = problem.splitlines()
    first = re.sub(r"^at \d+\(\d+\): ", "", lines[0])
    return " ".join([first, *(line for line in lines[1:] if line.startswith("error:"))])[:300]


class Matcher:
    """How far one answer has got in its grammar."""

    def __init__(self, matcher: Any, subject: str) -> None:
        self._matcher, self._subject = matcher, subject
        self._accepted: list[int] = []
        self._is_ahead = False  # of `_accepted`, which it stays if Ctrl-C comes while it tries drafts
        self._check()

    def begin_with(self, tokens: list[int]) -> None:
        """Advances the grammar over the beginning of the answer, which is already in the prompt."""
        if tokens and not self._matcher.consume_tokens(tokens):
            raise InputError(
                f"the message that is continued is not the beginning of an answer that fits {self._subject}"
            )
        self._accepted += tokens

    def accept(self, token: int) -> None:
        self._accepted.append(token)
        if not self._is_ahead:
            self._matcher.consume_token(token)

    def allowed_after(self, drafts: Sequence[int]) -> NDArray[np.uint8]:
        """Returns a mask with 1 for each id that may follow the drafts, which the grammar has to allow."""
        if self._is_ahead:
            self._matcher.reset()
            self._matcher.consume_tokens(self._accepted)
        self._is_ahead = bool(drafts)
        if drafts:
            self._matcher.consume_tokens(list(drafts))
        bits = self._matcher.compute_bitmask()
        if drafts:
            self._matcher.rollback(len(drafts))
        self._is_ahead = False
        self._check()
        return np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"{self._subject} cannot be followed: {_summary(self._matcher.get_error())}")


def fits(schema: Mapping[str, Any], text: str) -> bool:
    """Whether JSON on one line is a value of the schema. False for a schema that llguidance cannot compile."""
    import llguidance

    matcher = llguidance.LLMatcher(_byte_tokenizer(), json_rule("start", schema), log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@functools.cache
def _byte_tokenizer() -> Any:
    import llguidance

    return llguidance.LLTokenizer("byte")


@functools.lru_cache(maxsize=256)
def matches_pattern(pattern: str, text: str) -> bool:
    """Whether a schema's regular expression is found in the text.

    Python's `re` can take exponential time, and one client's pattern would then stall every request.
    """
    return fits({"type": "string", "pattern": pattern}, json.dumps(text, ensure_ascii=False))
