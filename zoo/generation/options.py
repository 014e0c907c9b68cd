"""The keywords of `generate`, checked once and merged with the checkpoint's defaults."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict

from zoo.errors import CheckpointError, InputError, suggestion
from zoo.fields import Fields
from zoo.inputs.frames import SELECTORS
from zoo.inputs.prompts import Rendering


class Options(TypedDict, total=False):
    """The keywords that `generate`, `generate_batch` and `stream` share. None means the same as leaving one out."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: bool | int | None
    json_schema: Mapping[str, Any] | None
    speculate: str | None
    thinking: bool | None
    tools: Sequence[Mapping[str, Any]] | None
    raw: bool | None
    add_generation_prompt: bool | None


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
_FILTERS = ("top_k", "top_p", "min_p")
_ELSEWHERE = {
    **dict.fromkeys(
        ["input_ids", "attention_mask", "pixel_values"],
        "generation does its own processing, so give it the text or messages, or a list of ids",
    ),
    "max_new_tokens": "use max_tokens",
    "do_sample": "temperature=0 is greedy, and any other temperature samples",
    "enable_thinking": "use thinking",
    "max_pixels": "give it to zoo.load, or put it in an image or video part",
    **dict.fromkeys(["images", "videos"], "in a batch, put each in its message's content"),
    **dict.fromkeys(SELECTORS, 'it goes with its video: videos=[{"video": path, "fps": 1}]'),
}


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
    def read(cls, folder: Path) -> Self:
        fields = Fields.read(folder / "generation_config.json", optional=True)
        names = ("temperature", *_FILTERS, "presence_penalty", "repetition_penalty")
        values = {name: fields.values[name] for name in names if name in fields}
        values["temperature"] = values.get("temperature", 1.0) if fields.flag("do_sample", False) else 0.0
        try:
            return cls(Sampling(**values), fields.integers("eos_token_id"))
        except InputError as error:
            raise CheckpointError(f"in {fields.where}, {error}") from error


def parse_options(options: Mapping[str, Any], defaults: Sampling) -> tuple[Sampling, Rendering]:
    known = Options.__annotations__
    for name in (name for name in options if name not in known):
        hint = f"; {_ELSEWHERE[name]}" if name in _ELSEWHERE else suggestion(name, known)
        raise InputError(f"there is no option called {name}{hint}")
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(given.get("logprobs"), bool):
        given["logprobs"] = 0 if given["logprobs"] else None
    if "json_schema" in given:
        if given.get("tools"):
            raise InputError("json_schema cannot be combined with tools: a call would not fit the schema")
        given.setdefault("thinking", False)
    rendering = Rendering(
        **{field.name: given.pop(field.name) for field in dataclasses.fields(Rendering) if field.name in given}
    )
    if "stop" in given:
        given["stop"] = tuple(given["stop"]) if isinstance(given["stop"], (list, tuple, set)) else (given["stop"],)
    if not defaults.temperature and given.keys() & _FILTERS:  # A filter on a greedy checkpoint would do nothing.
        given.setdefault("temperature", 1.0)
    return dataclasses.replace(defaults, **given), rendering
