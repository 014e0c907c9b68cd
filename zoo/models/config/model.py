"""The sizes that every family has."""

import dataclasses
import functools
import json
import numbers
import os
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from zoo.devices import DTYPES, dtype_name
from zoo.errors import InputError, UnsupportedError
from zoo.fields import Fields
from zoo.models.config.classifier import ClassifierConfig, read_classifier, with_new_head
from zoo.models.config.delta import DeltaConfig, read_delta
from zoo.models.config.experts import MoeConfig, read_moe
from zoo.models.config.family import Family, family_of
from zoo.models.config.quantization import stored_method
from zoo.models.config.rope import RopeConfig, read_rope
from zoo.models.config.unsupported import refuse_unsupported
from zoo.models.config.vision import VisionConfig, read_vision


@dataclass(frozen=True)
class Config:
    """A model's sizes, under the names of config.json. A vision model's text sizes are here too, not nested."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # 0 if every block has experts
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tie_word_embeddings: bool
    max_position_embeddings: int
    initializer_range: float
    eos_token_ids: tuple[int, ...]
    dtype: torch.dtype | None
    rope: RopeConfig
    vision: VisionConfig | None
    moe: MoeConfig | None
    delta: DeltaConfig | None
    fp8: bool = False  # whether the checkpoint stores its projections so
    settings: Any = field(default=None, kw_only=True)  # the keys that only this family has: see `Family.settings`
    classifier: ClassifierConfig | None = field(default=None, kw_only=True)  # if it has that head, and no `lm_head`
    _source: str = field(default="{}", repr=False, compare=False)  # the JSON that this was read from, for saving

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence can hold."""
        yarn = self.rope.yarn
        return max(self.max_position_embeddings, int(yarn.factor * yarn.original_length) if yarn else 0)

    @property
    def _fields(self) -> Fields:
        """All that config.json says."""
        return Fields(json.loads(self._source), "the config")

    def to_dict(self) -> dict[str, Any]:
        """What config.json said. transformers' Trainer gives this to its loggers."""
        return dict(self._fields.values)

    def to_json_string(self) -> str:
        """`to_dict` as JSON."""
        return json.dumps(self.to_dict(), indent=2)

    def first(self, count: int) -> Self:
        """The config of this model's first `count` blocks."""
        depth = self.num_hidden_layers
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 1 <= count <= depth:
            raise InputError(f"num_layers must be an integer from 1 to the model's {depth}, not {count!r}")
        kept = frozenset(range(count))
        moe = self.moe and replace(self.moe, layers=self.moe.layers & kept)
        delta = self.delta and replace(self.delta, layers=self.delta.layers & kept)
        settings = self.settings.first(count) if hasattr(self.settings, "first") else self.settings
        return replace(self, num_hidden_layers=int(count), moe=moe, delta=delta, settings=settings)

    def with_labels(self, count: int) -> Self:
        """The config of a sequence classifier with `count` labels on this decoder."""
        if self.classifier and len(self.classifier.labels) == count:
            return self
        family = family_of(self.model_type)
        top = Fields(with_new_head(self._fields.values, family, count), "the config")
        classifier = read_classifier(top, _text_section(top, family))
        return replace(self, classifier=classifier, tie_word_embeddings=False, _source=json.dumps(top.values))

    def without_labels(self) -> Self:
        """The config of the language model on this classifier's decoder."""
        return self.read({**self._fields.values, "architectures": [family_of(self.model_type).architecture]})

    @classmethod
    def read(cls, source: Mapping[str, Any] | str | os.PathLike[str]) -> Self:
        """Parse a config.json, given as its path, its folder or its contents."""
        if isinstance(source, Mapping):
            top = Fields(source, "the config")
        else:
            top = Fields.read(Path(source, "config.json") if Path(source).is_dir() else Path(source))
        family = family_of(top.text("model_type"), top.where)
        text = _text_section(top, family)
        refuse_unsupported(top, text, family)

        hidden_size = text.integer("hidden_size")
        heads = text.integer("num_attention_heads")
        kv_heads = text.integer("num_key_value_heads", heads)
        if heads % kv_heads:
            text.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
        head_dim = text.integer("head_dim", hidden_size // heads)
        length = text.integer("max_position_embeddings")
        vocab_size = text.integer("vocab_size")
        depth = text.integer("num_hidden_layers")
        moe = read_moe(text, depth, family.experts) if family.experts else None
        dtypes = [level.text(key) for level in (top, text) for key in ("dtype", "torch_dtype") if key in level]
        classifier = read_classifier(top, text)
        is_tied = any(level.flag("tie_word_embeddings", False) for level in (top, text))
        config = cls(
            model_type=family.model_type,
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            intermediate_size=0 if moe and len(moe.layers) == depth else text.integer("intermediate_size"),
            num_hidden_layers=depth,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=head_dim,
            rms_norm_eps=text.number("rms_norm_eps", 1e-6),
            attention_bias=text.flag("attention_bias", False),
            mlp_bias=text.flag("mlp_bias", False),
            tie_word_embeddings=is_tied and not classifier,
            max_position_embeddings=length,
            initializer_range=text.number("initializer_range", 0.02),
            eos_token_ids=tuple(dict.fromkeys(top.integers("eos_token_id") + text.integers("eos_token_id"))),
            dtype=DTYPES.get(dtypes[0]) if dtypes else None,
            rope=read_rope(text, head_dim, length, family.defaults.get("mrope_section", ())),
            vision=read_vision(top, hidden_size, vocab_size) if family.vision and "vision_config" in top else None,
            moe=moe,
            delta=read_delta(text, depth, family.attention_type) if family.delta_rule else None,
            fp8=stored_method(top) == "fp8",
            settings=_read_settings(text, family.settings) if family.settings else None,
            classifier=classifier,
            _source=json.dumps(dict(top.values), default=dtype_name),
        )
        if hasattr(config.settings, "check"):
            config.settings.check(config)
        return config


def _set_attribute(config: Config, name: str, value: Any, refuse: Any = Config.__setattr__) -> None:
    """transformers' Trainer sets `use_cache`, which means nothing here: a pass has a cache if it is given one."""
    if name != "use_cache":
        refuse(config, name, value)


Config.__setattr__ = _set_attribute  # type: ignore[method-assign,assignment]  # A frozen class cannot define its own.


def _text_section(top: Fields, family: Family) -> Fields:
    """The decoder's keys, with the family's own values filled in."""
    text = top.section("text_config") if "text_config" in top else top
    given = {key: value for key, value in text.values.items() if key in text}
    return Fields({**family.defaults, **given, **family.fixed}, text.where)


def _read_settings(text: Fields, settings: type) -> Any:
    readers: dict[Any, Callable[..., Any]] = {
        int: functools.partial(text.integer, least=0),
        float: functools.partial(text.number, zero=True),
        bool: text.flag,
        str: text.text,
        tuple[int, ...]: text.integers,
    }
    types = typing.get_type_hints(settings)
    values = {}
    for key in dataclasses.fields(settings):
        if types[key.name] not in readers:
            raise UnsupportedError(
                f"{settings.__name__}.{key.name} must be an int, float, bool, str or tuple[int, ...]"
            )
        values[key.name] = readers[types[key.name]](
            key.name, None if key.default is dataclasses.MISSING else key.default
        )
    return settings(**values)
