"""The settings of the rotary positions."""

import math
from dataclasses import dataclass

from zoo.errors import CheckpointError, UnsupportedError
from zoo.fields import Fields


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_length: int
    attention_factor: float
    beta_fast: float
    beta_slow: float
    truncate: bool


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    width: int  # the channels of a head that turn
    sections: tuple[int, ...] = ()  # M-RoPE: how many frequencies follow time, height and width
    yarn: Yarn | None = None


def read_rope(text: Fields, head_dim: int, length: int, default_sections: tuple[int, ...]) -> RopeConfig:
    # People add the older "rope_scaling" to a config that has "rope_parameters", so the two are merged.
    levels = [dict(text.section(key).values) for key in ("rope_parameters", "rope_scaling")]
    for level in levels:
        level["rope_type"] = level.get("rope_type") or level.get("type")
    merged = {key: value for level in levels for key, value in level.items() if value is not None}
    if "original_max_position_embeddings" in text:  # As in transformers, this comes before the rope settings' own.
        merged["original_max_position_embeddings"] = text.integer("original_max_position_embeddings")
    rope = Fields(merged, f"the rope settings of {text.where}")

    kind = rope.text("rope_type", "default")
    if kind not in ("default", "mrope", "yarn"):
        raise UnsupportedError(f'{text.where} asks for rope type "{kind}"; zoo implements "default" and "yarn"')
    if not rope.flag("mrope_interleaved", True):
        raise UnsupportedError(f"{text.where} asks for M-RoPE that is not interleaved, which no Qwen3 model uses")
    width = int(head_dim * rope.number("partial_rotary_factor", text.number("partial_rotary_factor", 1.0)))
    if width % 2 or not 0 < width <= head_dim:
        raise CheckpointError(f"{text.where} turns {width} of {head_dim} channels; it must be an even share of them")
    sections = rope.integers("mrope_section", default_sections)
    if len(sections) not in (0, 3):
        rope.refuse("mrope_section", "three integers")
    theta = rope.number("rope_theta", text.number("rope_theta", 10_000))
    return RopeConfig(theta, width, sections, _read_yarn(rope, length) if kind == "yarn" else None)


def _read_yarn(rope: Fields, length: int) -> Yarn:
    original = rope.integer("original_max_position_embeddings", length)
    factor = rope.number("factor", length / original if length > original else None)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    mscale = rope.number("mscale", 0, zero=True)
    mscale_all_dim = rope.number("mscale_all_dim", 0, zero=True)
    usual_factor = gain(mscale) / gain(mscale_all_dim) if mscale and mscale_all_dim else gain(1)
    return Yarn(
        factor=factor,
        original_length=original,
        attention_factor=rope.number("attention_factor", usual_factor),
        beta_fast=rope.number("beta_fast", 32),
        beta_slow=rope.number("beta_slow", 1),
        truncate=rope.flag("truncate", True),
    )
