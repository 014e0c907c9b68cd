"""How one reply is sampled and ended, and the defaults that a checkpoint brings for that."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from zoo.errors import CheckpointError, InputError
from zoo.fields import Fields, Folder

MAX_TOKENS = 4096  # unless it is given
MOST_LOGPROBS = 20
SPECULATIONS = ("ngram", "mtp")

_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_tokens": (numbers.Integral, lambda x: x >= 1, "an integer of at least 1"),
    "temperature": (numbers.Real, lambda x: 0 <= x < math.inf, "a number of at least 0"),
    "top_k": (numbers.Integral, lambda x: x >= -1, "a positive integer, or 0 for no limit"),
    "top_p": (numbers.Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (numbers.Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "presence_penalty": (numbers.Real, lambda x: -2 <= x <= 2, "from -2 to 2"),
    "repetition_penalty": (numbers.Real, lambda x: 0.01 <= x <= 100, "from 0.01 to 100, where 1 is none"),
    "seed": (numbers.Integral, lambda x: True, "an integer"),
    "logprobs": (numbers.Integral, lambda x: 0 <= x <= MOST_LOGPROBS, f"True, or a count of up to {MOST_LOGPROBS}"),
}
FILTERS = ("top_k", "top_p", "min_p")


@dataclass(frozen=True)
class Sampling:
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
        for name, (kind, allowed, wanted) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not allowed(value)):
                raise InputError(f"{name} must be {wanted}, not {value!r}")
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
class Defaults:
    """What generation_config.json says."""

    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    eos_ids: tuple[int, ...] = ()

    @classmethod
    def read(cls, folder: Folder) -> Self:
        fields = Fields.read(folder / "generation_config.json", optional=True)
        names = ("temperature", *FILTERS, "presence_penalty", "repetition_penalty")
        values = {name: fields.values[name] for name in names if name in fields}
        values["temperature"] = values.get("temperature", 1.0) if fields.flag("do_sample", False) else 0.0
        try:
            return cls(Sampling(**values), fields.integers("eos_token_id"))
        except InputError as error:
            raise CheckpointError(f"in {fields.where}, {error}") from error
