"""What a family of models says about itself, and the register of all families."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from zoo.errors import InputError, UnsupportedError
from zoo.models.config.experts import ExpertLayout


@dataclass(frozen=True)
class Family:
    """All that zoo knows of one `model_type`, besides what its layers declare. Add one with `register`.

    model_type: as in config.json.
    network: the subclass of `Network` that runs it, which is called with a `Config` and a choice of kernels.
    architecture: the name of transformers' class, which saved checkpoints and adapters give.
    short_names: names for `zoo.load`, each with its hub id.

    The config:
    defaults: values for keys that config.json leaves out. fixed: values that hold whatever it says.
    settings: a frozen dataclass of further keys, which becomes `config.settings`. Its fields may be of the types `int`,
        `float`, `bool`, `str` and `tuple[int, ...]`, and one without a default is required. It may have two methods:
        `check(config)` may refuse the config, and `first(count)` gives the settings of only the first blocks.
    experts: how it publishes its experts ("separate", "fused" or "transposed"), if it has any. Fills `config.moe`.
    delta_rule, vision: whether to fill `config.delta` and `config.vision`.
    attention_type: beside the delta rule, what `layer_types` may call the other blocks in place of "full_attention".

    Stored tensors, by their names without `model.` and `language_model.`:
    landmark: a tensor by which the decoder is found among those of a larger model.
    decoder_parts: the decoder's child modules, which are then taken from there.
    ignored_tensors: regular expressions for the beginnings of names that are left unused. Any other unused one raises.

    tokenizer_class: transformers' class if tokenizer_config.json names none, or always with `tokenizer_is_misnamed`.
    draft_head: the module that the `mtp.*` tensors fill, for `speculate="mtp"`. With several residual streams, it
        takes and gives those, and has a method `from_streams`.
    """

    model_type: str
    network: type
    architecture: str
    _: KW_ONLY
    short_names: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    settings: type | None = None
    experts: ExpertLayout | None = None
    delta_rule: bool = False
    vision: bool = False
    landmark: str = "layers.0.input_layernorm.weight"
    decoder_parts: tuple[str, ...] = ("embed_tokens", "layers", "norm")
    ignored_tensors: tuple[str, ...] = ()
    tokenizer_class: str = "Qwen2Tokenizer"
    tokenizer_is_misnamed: bool = False
    draft_head: type | None = None
    attention_type: str = "full_attention"


FAMILIES: dict[str, Family] = {}


def register(family: Family) -> Family:
    """Let `zoo.load` and `zoo.from_config` run this family, in place of any earlier one of its `model_type`."""
    if not isinstance(family, Family):
        raise InputError(f"register takes a Family(model_type, network, architecture), not {family!r:.60}")
    FAMILIES[family.model_type] = family
    return family


def family_of(model_type: str, where: str = "the config") -> Family:
    if model_type not in FAMILIES:
        raise UnsupportedError(f'{where} is of type "{model_type}"; zoo runs {", ".join(sorted(FAMILIES))}')
    return FAMILIES[model_type]


def hub_ids(owner: str, names: list[str], suffix: str = "") -> dict[str, str]:
    """Short names for the repositories of one owner, whose names may have a suffix that the short ones lack."""
    return {name: f"{owner}/{name}{suffix}" for name in names}
