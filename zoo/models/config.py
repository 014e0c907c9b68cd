"""config.json, parsed and checked. Every size of a model comes from here."""

import json
import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch

from zoo.devices import DTYPES, dtype_name
from zoo.errors import CheckpointError, InputError, UnsupportedError
from zoo.fields import Fields
from zoo.models.config_keys import refuse_unsupported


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


@dataclass(frozen=True)
class VisionConfig:
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    out_hidden_size: int
    in_channels: int
    patch_size: int
    temporal_patch_size: int
    spatial_merge_size: int
    num_position_embeddings: int
    deepstack_visual_indexes: tuple[int, ...]
    rope_theta: float
    image_token_id: int
    video_token_id: int

    @property
    def placeholders(self) -> tuple[int, int]:
        return self.image_token_id, self.video_token_id

    @property
    def patch_values(self) -> int:
        return self.in_channels * self.temporal_patch_size * self.patch_size**2


ExpertLayout = Literal["separate", "fused", "transposed"]


@dataclass(frozen=True)
class MoeConfig:
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int  # 0 for no shared expert
    norm_topk_prob: bool
    layers: frozenset[int]  # the blocks that have experts; the others are dense
    router_aux_loss_coef: float
    layout: ExpertLayout  # how the experts are stored: see layers/experts.py


@dataclass(frozen=True)
class DeltaConfig:
    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_dim: int
    layers: frozenset[int]  # the blocks that use the delta rule; the others attend

    @property
    def conv_channels(self) -> int:
        return 2 * self.num_key_heads * self.key_head_dim + self.num_value_heads * self.value_head_dim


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
    _source: str = field(default="{}", repr=False, compare=False)  # the JSON that this was read from, for saving

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence can hold."""
        yarn = self.rope.yarn
        return max(self.max_position_embeddings, int(yarn.factor * yarn.original_length) if yarn else 0)

    def first(self, count: int) -> Self:
        """The config of this model's first `count` blocks."""
        depth = self.num_hidden_layers
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 1 <= count <= depth:
            raise InputError(f"num_layers must be an integer from 1 to the model's {depth}, not {count!r}")
        kept = frozenset(range(count))
        moe = self.moe and replace(self.moe, layers=self.moe.layers & kept)
        delta = self.delta and replace(self.delta, layers=self.delta.layers & kept)
        return replace(self, num_hidden_layers=int(count), moe=moe, delta=delta)

    @classmethod
    def read(cls, source: Mapping[str, Any] | str | os.PathLike[str]) -> Self:
        """Parse a config.json, given as its path, its folder or its contents."""
        if isinstance(source, Mapping):
            top = Fields(source, "the config")
        else:
            top = Fields.read(Path(source, "config.json") if Path(source).is_dir() else Path(source))
        text = top.section("text_config") if "text_config" in top else top
        model_type = top.text("model_type")
        if model_type not in _DEFAULTS:
            raise UnsupportedError(f'{top.where} is of type "{model_type}"; zoo runs {", ".join(_DEFAULTS)}')
        defaults = _DEFAULTS[model_type]
        refuse_unsupported(top, text, defaults.hybrid)

        hidden_size, heads = text.integer("hidden_size"), text.integer("num_attention_heads")
        kv_heads = text.integer("num_key_value_heads", heads)
        if heads % kv_heads:
            text.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
        head_dim = text.integer("head_dim", defaults.head_dim or hidden_size // heads)
        length = text.integer("max_position_embeddings")
        vocab_size, depth = text.integer("vocab_size"), text.integer("num_hidden_layers")
        moe = _read_moe(text, defaults, depth)
        dtypes = [level.text(key) for level in (top, text) for key in ("dtype", "torch_dtype") if key in level]
        return cls(
            model_type=model_type,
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
            tie_word_embeddings=any(level.flag("tie_word_embeddings", False) for level in (top, text)),
            max_position_embeddings=length,
            initializer_range=text.number("initializer_range", 0.02),
            eos_token_ids=tuple(dict.fromkeys(top.integers("eos_token_id") + text.integers("eos_token_id"))),
            dtype=DTYPES.get(dtypes[0]) if dtypes else None,
            rope=_read_rope(text, defaults, head_dim, length),
            vision=_read_vision(top, hidden_size, vocab_size) if defaults.vision and "vision_config" in top else None,
            moe=moe,
            delta=_read_delta(text, depth) if defaults.hybrid else None,
            fp8=_is_fp8(top) | _is_fp8(text),
            _source=json.dumps(dict(top.values), default=dtype_name),
        )


@dataclass(frozen=True)
class _Defaults:
    """What a family means by a key that its config leaves out."""

    architecture: str  # transformers' class, which saved checkpoints and adapters name
    head_dim: int | None = None
    rope_theta: float = 10_000
    mrope_section: tuple[int, ...] = ()
    vision: bool = False
    rotary_share: float = 1.0
    hybrid: bool = False
    experts: ExpertLayout | None = None  # as the family publishes them


_QWEN3_5 = partial(_Defaults, head_dim=256, mrope_section=(11, 11, 10), rotary_share=0.25, hybrid=True)
_QWEN3_VL = partial(_Defaults, rope_theta=500_000, mrope_section=(24, 20, 20), vision=True)
_DEFAULTS = {
    "llama": _Defaults("LlamaForCausalLM"),
    "qwen3": _Defaults("Qwen3ForCausalLM", head_dim=128),
    "qwen3_moe": _Defaults("Qwen3MoeForCausalLM", experts="separate"),
    "qwen3_vl": _QWEN3_VL("Qwen3VLForConditionalGeneration", head_dim=128),
    "qwen3_vl_moe": _QWEN3_VL("Qwen3VLMoeForConditionalGeneration", experts="transposed"),
    "qwen3_5": _QWEN3_5("Qwen3_5ForConditionalGeneration", vision=True),
    "qwen3_5_moe": _QWEN3_5("Qwen3_5MoeForConditionalGeneration", vision=True, experts="fused"),
    "qwen3_5_text": _QWEN3_5("Qwen3_5ForCausalLM"),
    "qwen3_5_moe_text": _QWEN3_5("Qwen3_5MoeForCausalLM", experts="fused"),
}


def architecture_of(config: Config) -> str:
    return _DEFAULTS[config.model_type].architecture


def _is_fp8(level: Fields) -> bool:
    key = next((key for key in ("quantization_config", "quantization") if key in level), None)
    if key is None:
        return False
    settings, cure = (
        level.section(key),
        'load the unquantised checkpoint with quantize="int4" or "int8", or Qwen\'s FP8 one',
    )
    method = settings.text("quant_method", "an unnamed method")
    if method.lower() != "fp8":
        name = method.upper() if method.lower() in ("awq", "gptq") else method
        raise UnsupportedError(f"{level.where} is quantised with {name}, which zoo does not read; {cure}")
    if settings.integers("weight_block_size") != (128, 128) or settings.text("fmt", "e4m3") != "e4m3":
        raise UnsupportedError(f"{level.where} is in FP8, but not e4m3 with a weight_block_size of [128, 128]; {cure}")
    return True


def _read_rope(text: Fields, defaults: _Defaults, head_dim: int, length: int) -> RopeConfig:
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
    width = int(
        head_dim * rope.number("partial_rotary_factor", text.number("partial_rotary_factor", defaults.rotary_share))
    )
    if width % 2 or not 0 < width <= head_dim:
        raise CheckpointError(f"{text.where} turns {width} of {head_dim} channels; it must be an even share of them")
    sections = rope.integers("mrope_section", defaults.mrope_section)
    if len(sections) not in (0, 3):
        rope.refuse("mrope_section", "three integers")
    theta = rope.number("rope_theta", text.number("rope_theta", defaults.rope_theta))
    return RopeConfig(theta, width, sections, _read_yarn(rope, length) if kind == "yarn" else None)


def _read_yarn(rope: Fields, length: int) -> Yarn:
    original = rope.integer("original_max_position_embeddings", length)
    factor = rope.number("factor", length / original if length > original else None)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    own, overall = rope.number("mscale", 0, zero=True), rope.number("mscale_all_dim", 0, zero=True)
    return Yarn(
        factor=factor,
        original_length=original,
        attention_factor=rope.number("attention_factor", gain(own) / gain(overall) if own and overall else gain(1)),
        beta_fast=rope.number("beta_fast", 32),
        beta_slow=rope.number("beta_slow", 1),
        truncate=rope.flag("truncate", True),
    )


def _read_moe(text: Fields, defaults: _Defaults, depth: int) -> MoeConfig | None:
    if defaults.experts is None:
        return None
    count, top_k = (
        text.integer("num_local_experts" if "num_local_experts" in text else "num_experts"),
        text.integer("num_experts_per_tok"),
    )
    if top_k > count:
        text.refuse("num_experts_per_tok", f"at most the {count} experts")
    step, dense = (
        (1, ()) if defaults.hybrid else (text.integer("decoder_sparse_step", 1), text.integers("mlp_only_layers"))
    )
    return MoeConfig(
        num_experts=count,
        num_experts_per_tok=top_k,
        moe_intermediate_size=text.integer("moe_intermediate_size"),
        shared_expert_intermediate_size=text.integer("shared_expert_intermediate_size") if defaults.hybrid else 0,
        norm_topk_prob=defaults.hybrid or defaults.vision or text.flag("norm_topk_prob", False),  # Only Qwen3-MoE asks.
        layers=frozenset(range(step - 1, depth, step)) - frozenset(dense),
        router_aux_loss_coef=text.number("router_aux_loss_coef", 0.001, zero=True),
        layout=defaults.experts,
    )


def _read_delta(text: Fields, depth: int) -> DeltaConfig:
    linear, full = "linear_attention", "full_attention"
    interval = text.integer("full_attention_interval", 4)
    kinds = text.values.get("layer_types") or [linear if (index + 1) % interval else full for index in range(depth)]
    if not isinstance(kinds, (list, tuple)) or len(kinds) != depth or any(kind not in (linear, full) for kind in kinds):
        text.refuse("layer_types", f'"{linear}" or "{full}" for each of the {depth} layers')
    if not text.flag("attn_output_gate", True):
        raise UnsupportedError(f"{text.where} turns off the gate on attention, which every Qwen3.5 model has")
    delta = DeltaConfig(
        num_key_heads=text.integer("linear_num_key_heads"),
        num_value_heads=text.integer("linear_num_value_heads"),
        key_head_dim=text.integer("linear_key_head_dim"),
        value_head_dim=text.integer("linear_value_head_dim"),
        conv_kernel_dim=text.integer("linear_conv_kernel_dim", 4, least=2),
        layers=frozenset(index for index, kind in enumerate(kinds) if kind == linear),
    )
    if delta.num_value_heads % delta.num_key_heads:
        text.refuse("linear_num_key_heads", f"a divisor of the {delta.num_value_heads} value heads")
    return delta


def _read_vision(top: Fields, text_width: int, vocab_size: int) -> VisionConfig:
    fields = top.section("vision_config")
    if fields.text("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise UnsupportedError(f'{fields.where} asks for "{fields.text("hidden_act")}", not "gelu_pytorch_tanh"')
    vision = VisionConfig(
        depth=fields.integer("depth"),
        hidden_size=fields.integer("hidden_size"),
        intermediate_size=fields.integer("intermediate_size"),
        num_heads=fields.integer("num_heads"),
        out_hidden_size=fields.integer("out_hidden_size"),
        in_channels=fields.integer("in_channels", 3),
        patch_size=fields.integer("patch_size"),
        temporal_patch_size=fields.integer("temporal_patch_size"),
        spatial_merge_size=fields.integer("spatial_merge_size"),
        num_position_embeddings=fields.integer("num_position_embeddings"),
        deepstack_visual_indexes=fields.integers("deepstack_visual_indexes"),
        rope_theta=fields.section("rope_parameters").number("rope_theta", 10_000),
        image_token_id=top.integer("image_token_id", least=0),
        video_token_id=top.integer("video_token_id", top.integer("image_token_id", least=0) + 1, least=0),
    )
    if vision.out_hidden_size != text_width:
        fields.refuse("out_hidden_size", f"the text model's hidden size, {text_width}")
    if vision.hidden_size % (4 * vision.num_heads):
        fields.refuse("hidden_size", f"a multiple of 4 x {vision.num_heads} heads")
    if math.isqrt(vision.num_position_embeddings) ** 2 != vision.num_position_embeddings:
        fields.refuse("num_position_embeddings", "a square number")
    if any(index >= vision.depth for index in vision.deepstack_visual_indexes):
        fields.refuse("deepstack_visual_indexes", f"blocks of the tower, 0 to {vision.depth - 1}")
    for key in ("image_token_id", "video_token_id"):
        if getattr(vision, key) >= vocab_size:
            top.refuse(key, f"below the vocabulary's size, {vocab_size}")
    return vision
