"""Keys of config.json that ask for something that zoo does not do. Each is refused or warned of by name."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping

from zoo.errors import UnsupportedError
from zoo.fields import Fields
from zoo.models.config.family import Family

# The values that zoo implements, for keys whose other values change the result of every call.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "per_layer_config": ({},),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
_ROPE_KEYS = {
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "interleaved",
    "factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale",
    "mscale_all_dim",
}  # fmt: skip


def refuse_unsupported(top: Fields, text: Fields, family: Family) -> None:
    """`text` is the decoder's section of the config, or `top` itself if there is none."""
    read_by_family = {key.name for key in dataclasses.fields(family.settings)} if family.settings else set()
    for level in (text, top):
        for key, values in _IMPLEMENTED.items():
            if key in level and key not in read_by_family and level.values[key] not in values:
                given = level.values[key]
                asked = f'"{given}"' if isinstance(given, str) else given
                raise UnsupportedError(f"{level.where} asks for {asked} in {key}; zoo implements {values[0]!r}")
    kinds = text.values.get("layer_types") or ()
    if not isinstance(kinds, (list, tuple)):
        text.refuse("layer_types", "a list")
    if text.flag("use_sliding_window", False) or "sliding_attention" in kinds:
        raise UnsupportedError(f"{text.where} asks for sliding-window attention, which zoo does not implement")
    if not family.delta_rule and any(kind not in ("full_attention", "attention") for kind in kinds):
        raise UnsupportedError(f'{text.where} has layer_types other than "full_attention", which this family lacks')
    for key in _ROPE_SECTIONS:
        if any(isinstance(value, Mapping) for value in text.section(key).values.values()):
            raise UnsupportedError(f"{text.where} gives {key} for each type of layer; give one set for all layers")
        if _rope_type(top.section(key)) not in (None, *(_rope_type(text.section(name)) for name in _ROPE_SECTIONS)):
            raise UnsupportedError(f"{key} has no effect at the top of {top.where}; move it into text_config")
        if _rope_type(top.section("vision_config").section(key)) not in (None, "axial"):
            raise UnsupportedError(f"{top.where} scales the tower's positions in {key}, which zoo does not implement")


def _rope_type(rope: Fields) -> str | None:
    """None for positions that are not scaled."""
    kind = rope.values.get("rope_type") or rope.values.get("type")
    return None if kind in ("default", "mrope") else kind


def warn_of_unused(top: Fields) -> None:
    """For keys that matter only in training, or that transformers by default does not apply either."""
    for key, consequence in _unused(top):
        warnings.warn(f"{key} in the model's config is not applied: {consequence}", stacklevel=1)


def _unused(top: Fields) -> Iterator[tuple[str, str]]:
    text = top.section("text_config") if "text_config" in top else top
    if text.values.get("attention_dropout"):
        yield "attention_dropout", "attention has no dropout in training"
    if text.values.get("output_router_logits"):
        yield "output_router_logits", "in training, the loss includes the router's only with balance_loss=True"
    if text.values.get("dual_chunk_attention_config"):
        yield "dual_chunk_attention_config", "prompts longer than its chunks get ordinary attention"
    if any(name.startswith("AutoModel") for name in top.section("auto_map").values):
        yield "auto_map", "the checkpoint's own code is never run, so this is the family's ordinary model"
    for section in map(text.section, _ROPE_SECTIONS):
        for key in sorted(key for key in section.values if key in section and key not in _ROPE_KEYS):
            yield key, "zoo knows no such rope setting"
        if section.values.get("factor") not in (None, 1) and not any(
            _rope_type(text.section(name)) for name in _ROPE_SECTIONS
        ):
            yield "factor", 'it needs "rope_type": "yarn"'
