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

MAX_LOGPROBS = 20
_UNSET_MAX_LENGTH = 20  # Older versions of transformers saved this default of theirs with every model.

_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_tokens": (numbers.Integral, lambda x: x >= 1, "an integer of at least 1"),
    "temperature": (numbers.Real, lambda x: 0 <= x < math.inf, "a number of at least 0"),
    "top_k": (numbers.Integral, lambda x: x >= -1, "a positive integer, or 0 for no limit"),
    "top_p": (numbers.Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (numbers.Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "presence_penalty": (numbers.Real, lambda x: -2 <= x <= 2, "from -2 to 2"),
    "repetition_penalty": (numbers.Real, lambda x: 0.01 <= x <= 100, "from 0.01 to 100, where 1 is none"),
    "seed": (numbers.Integral, lambda x: True, "an integer"),
    "logprobs": (numbers.Integral, lambda x: 0 <= x <= MAX_LOGPROBS, f"True, or a count of up to {MAX_LOGPROBS}"),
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

    def __post_init__(self) -> None:
        for name, (kind, is_valid, expected) in _RANGES.items():
            value = getattr(self, name)
            if kind is numbers.Integral and isinstance(value, float) and value.is_integer():
                object.__setattr__(self, name, value := int(value))  # Many tools write 20 as 20.0.
            if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not is_valid(value)):
                raise InputError(f"{name} must be {expected}, not {value!r}")
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError(f"stop must be a string or a list of strings, none empty, not {list(self.stop)!r}")
        if self.ignore_eos not in (True, False):
            raise InputError(f"ignore_eos must be True or False, not {self.ignore_eos!r}")
        if self.speculate is not None and self.speculate not in SPECULATIONS:
            raise InputError(f'speculate must be "ngram" or "mtp", not {self.speculate!r}')
        if not isinstance(self.json_schema, (Mapping, type(None))):
            raise InputError("json_schema must be a mapping; from a pydantic model, take model_json_schema()")
        if self.json_schema is not None and self.ignore_eos:
            raise InputError("json_schema cannot be combined with ignore_eos")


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
