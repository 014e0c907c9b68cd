"""How one reply is sampled and ended, and the defaults that a checkpoint brings for that."""

import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from zoo.choices import MAX_TOKENS, SPECULATIONS
from zoo.errors import CheckpointError, InputError
from zoo.fields import Fields, Folder, has_tokenizer
from zoo.sampling import config_keys
from zoo.sampling.bans import Bans
from zoo.sampling.tool_choice import ToolChoice

MAX_LOGPROBS = 20
_MAX_BIAS = 100
ANSWER_FORMATS = ("json_schema", "regex", "choices")
_UNSET_MAX_LENGTH = 20  # Older versions of transformers saved this default of theirs with every model.

_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_tokens": (numbers.Integral, lambda x: x >= 0, "an integer of at least 1"),
    "min_tokens": (numbers.Integral, lambda x: x >= 0, "an integer of at least 0"),
    "thinking_token_budget": (numbers.Integral, lambda x: x >= 0, "an integer of at least 0"),
    "temperature": (numbers.Real, lambda x: 0 <= x < math.inf, "a number of at least 0"),
    "top_k": (numbers.Integral, lambda x: x >= -1, "a positive integer, or 0 for no limit"),
    "top_p": (numbers.Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "min_p": (numbers.Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "presence_penalty": (numbers.Real, lambda x: -2 <= x <= 2, "from -2 to 2"),
    "frequency_penalty": (numbers.Real, lambda x: -2 <= x <= 2, "from -2 to 2"),
    "repetition_penalty": (numbers.Real, lambda x: 0.01 <= x <= 100, "from 0.01 to 100, where 1 is none"),
    "seed": (numbers.Integral, lambda x: True, "an integer"),
    **dict.fromkeys(
        ["logprobs", "prompt_logprobs"],
        (numbers.Integral, lambda x: 0 <= x <= MAX_LOGPROBS, f"True, or a count of up to {MAX_LOGPROBS}"),
    ),
}
FILTERS = ("top_k", "top_p", "min_p")


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # of how many of the likeliest ids, besides the chosen one
    json_schema: Mapping[str, Any] | None = None
    speculate: str | None = None
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    stop_token_ids: tuple[int, ...] = ()
    min_tokens: int = 0
    thinking_token_budget: int | None = None
    prompt_logprobs: int | None = None  # like `logprobs`
    echo: bool = False
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    tool_choice: ToolChoice = dataclasses.field(default_factory=ToolChoice)
    adapter: int = 0  # the number of one that a server has by name

    def __post_init__(self) -> None:
        for name, (kind, is_valid, expected) in _RANGES.items():
            value = getattr(self, name)
            if kind is numbers.Integral and isinstance(value, float) and value.is_integer():
                object.__setattr__(self, name, value := int(value))  # Many tools write 20 as 20.0.
            if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not is_valid(value)):
                raise InputError(f"{name} must be {expected}, not {value!r}")
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError(f"stop must be a string or a list of strings, none empty, not {list(self.stop)!r}")
        for name in ("ignore_eos", "echo"):
            if getattr(self, name) not in (True, False):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.speculate is not None and self.speculate not in SPECULATIONS:
            raise InputError(f'speculate must be "ngram" or "mtp", not {self.speculate!r}')
        if self.max_tokens == 0 and not self.echo and self.prompt_logprobs is None:
            raise InputError("max_tokens must be an integer of at least 1, or 0 with echo or prompt_logprobs")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens must be at most max_tokens ({self.max_tokens}), not {self.min_tokens}")
        if not all(map(_is_token_id, self.stop_token_ids)):
            raise InputError(f"stop_token_ids must be a list of token ids, not {list(self.stop_token_ids)!r:.60}")
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))
        self._check_answer_format()

    def _check_answer_format(self) -> None:
        if not isinstance(self.json_schema, (Mapping, type(None))):
            raise InputError("json_schema must be a mapping; from a pydantic model, take model_json_schema()")
        if not isinstance(self.regex, (str, type(None))):
            raise InputError(f"regex must be a string, not {self.regex!r:.60}")
        if self.choices is not None and not (self.choices and all(isinstance(x, str) and x for x in self.choices)):
            raise InputError(f"choices must be a list of strings, none empty, not {list(self.choices)!r:.60}")
        formats = [name for name in ANSWER_FORMATS if getattr(self, name) is not None]
        if len(formats) > 1:
            raise InputError(f"{formats[0]} cannot be combined with {formats[1]}")
        if formats and self.ignore_eos:
            raise InputError(f"{formats[0]} cannot be combined with ignore_eos")

    @property
    def answer_format(self) -> str | None:
        """The name of the option that the answer is held to, if there is one."""
        return next((name for name in ANSWER_FORMATS if getattr(self, name) is not None), None)


def _is_token_id(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def _checked_bias(given: Any) -> dict[int, float]:
    """JSON has only strings as keys, so an id may be one."""
    expected = f"logit_bias must be a mapping from token ids to numbers from -{_MAX_BIAS} to {_MAX_BIAS}"
    if not isinstance(given, Mapping):
        raise InputError(f"{expected}, not {given!r:.60}")
    for token, bias in given.items():
        is_id = token.isdecimal() and len(token) < 12 if isinstance(token, str) else _is_token_id(token)
        is_number = isinstance(bias, numbers.Real) and not isinstance(bias, bool)
        if not (is_id and is_number and abs(bias) <= _MAX_BIAS):
            raise InputError(f"{expected}, and has {token!r:.30}: {bias!r:.30}")
    return {int(token): float(bias) for token, bias in given.items()}


@dataclass(frozen=True)
class GenerationConfig:
    """What generation_config.json says. Without that file, transformers takes the same keys from config.json."""

    sampling: SamplingParams = dataclasses.field(default_factory=SamplingParams)
    eos_ids: tuple[int, ...] = ()
    bans: Bans | None = None
    max_new_tokens: int | None = None
    max_length: int | None = None  # of the prompt and the reply together

    @classmethod
    def read(cls, folder: Folder) -> Self:
        """Reads the checkpoint's defaults, and warns of each key that would change a reply and is not applied."""
        fields = _read_fields(folder)
        values = {name: fields.values[name] for name in config_keys.SAMPLING if name in fields}
        values["temperature"] = values.get("temperature", 1.0) if fields.flag("do_sample", False) else 0.0
        unapplied = config_keys.unapplied(fields) + [key for key in fields.values if _is_unusable(fields, key)]
        usable = Fields({key: value for key, value in fields.values.items() if key not in unapplied}, fields.where)
        if stops := fields.values.get("stop_strings"):
            stops = stops if isinstance(stops, list) else [stops]
            if has_tokenizer(folder) and all(isinstance(stop, str) and stop for stop in stops):
                values["stop"] = tuple(stops)
            else:
                unapplied.append("stop_strings")
        try:
            sampling = SamplingParams(**values)
        except InputError as error:
            raise CheckpointError(f"in {fields.where}, {error}") from error
        if unapplied:
            settings = ", ".join(f"{key}={fields.values[key]!r:.40}" for key in unapplied)
            warnings.warn(f"{fields.where} sets {settings}, which zoo does not apply to its replies", stacklevel=1)
        max_new_tokens = usable.integer("max_new_tokens") if "max_new_tokens" in usable else None
        max_length = usable.integer("max_length", _UNSET_MAX_LENGTH)
        return cls(
            sampling,
            fields.integers("eos_token_id"),
            Bans.read(usable),
            max_new_tokens,
            None if max_length == _UNSET_MAX_LENGTH else max_length,
        )

    @property
    def longest_reply(self) -> int:
        """The most that `max_tokens` gives for any prompt."""
        return self.max_new_tokens or MAX_TOKENS

    def max_tokens(self, prompt_tokens: int) -> int:
        """Returns the limit on the reply's length for a call that gives no `max_tokens`."""
        if self.max_new_tokens or not self.max_length:
            return self.longest_reply
        if prompt_tokens < self.max_length:
            return min(MAX_TOKENS, self.max_length - prompt_tokens)
        message = f"the checkpoint's max_length of {self.max_length:,} leaves no room for a reply, and is not applied"
        warnings.warn(message, stacklevel=1)
        return MAX_TOKENS


def _is_unusable(fields: Fields, key: str) -> bool:
    """Whether a length or a ban has a value that cannot be applied. The model is of use without it."""
    single_key = Fields({key: fields.values[key]}, fields.where)
    try:
        Bans.read(single_key)
        single_key.integer("max_new_tokens", 1)
        single_key.integer("max_length", 1)
    except CheckpointError:
        return True
    return False


def _read_fields(folder: Folder) -> Fields:
    if (path := folder / "generation_config.json").exists():
        return Fields.read(path)
    config = Fields.read(folder / "config.json", optional=True)
    return Fields({key: value for key, value in config.values.items() if key in config_keys.DECODING}, config.where)
