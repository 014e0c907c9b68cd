"""From the metadata of a model and of its mmproj to the config.json that they were made from."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from zoo.errors import CheckpointError, UnsupportedError
from zoo.fields import Fields
from zoo.gguf_format.header import Entry, as_written

# Each architecture's model type without a tower, and with one.
MODEL_TYPES: dict[str, tuple[str, str | None]] = {
    "llama": ("llama", None),
    "qwen2": ("qwen2", None),
    "qwen3": ("qwen3", None),
    "qwen3moe": ("qwen3_moe", None),
    "qwen3vl": ("qwen3_vl", "qwen3_vl"),
    "qwen3vlmoe": ("qwen3_vl_moe", "qwen3_vl_moe"),
    "qwen35": ("qwen3_5_text", "qwen3_5"),
    "qwen35moe": ("qwen3_5_moe_text", "qwen3_5_moe"),
}
_MOST_BLOCKS = 1024
_YARN = {
    "factor": "factor", "original_context_length": "original_max_position_embeddings", "yarn_truncate": "truncate",
    "yarn_attn_factor": "attention_factor", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow",
}  # fmt: skip
_WITHOUT_EFFECT = {"vocab_size", "n_deepstack_layers", "rope.scaling.finetuned", "rope.scaling.type"}
# Keys that zoo takes only with these values.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,), "attention.sliding_window": (0,), "expert_gating_func": (1,),
    "expert_weights_norm": (True,), "expert_weights_scale": (0, 1), "expert_group_count": (0, 1),
    "rope.scaling.type": ("none", "yarn"), "rope.scaling.attn_factor": (1,), "rope.scaling.yarn_ext_factor": (1, -1),
}  # fmt: skip
_TOKENS = {
    "image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>",
}  # fmt: skip


def architecture_of(metadata: Fields) -> str:
    name = metadata.text("general.architecture")
    if name == "clip":
        raise CheckpointError(f"{metadata.where} holds a vision tower; name the model's file, which will find it")
    if metadata.text("general.type", "model") == "adapter":
        raise UnsupportedError(f"{metadata.where} holds an adapter; zoo reads those in peft's format")
    if name not in MODEL_TYPES:
        raise UnsupportedError(f'{metadata.where} is of the architecture "{name}"; zoo runs {", ".join(MODEL_TYPES)}')
    return name


class _Keys:
    """The keys of one architecture, without its prefix. It notes which of them have been looked at."""

    def __init__(self, metadata: Fields) -> None:
        self.architecture = architecture_of(metadata)
        self.metadata = metadata
        self._seen = set[str]()

    def __call__(self, key: str) -> str:
        self._seen.add(name := f"{self.architecture}.{key}")
        return name

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        return self.metadata.integer(self(key), default, least=least)

    def value(self, key: str) -> Any:
        return self.metadata.values.get(self(key))

    def unseen(self) -> list[str]:
        own = (key for key in self.metadata.values if key.startswith(f"{self.architecture}.") and key not in self._seen)
        return [key for key in own if key.partition(".")[2] not in _WITHOUT_EFFECT]


def text_settings(metadata: Fields, entries: Mapping[str, Entry], *, warn: bool = False) -> dict[str, Any]:
    """The decoder's part of config.json. What the metadata leaves open, the tensors decide."""
    keys = _Keys(metadata)
    for key, values in _IMPLEMENTED.items():
        if keys.value(key) not in (None, *values):
            raise UnsupportedError(
                f"{metadata.where} has {keys.value(key)!r} in {keys(key)}, which zoo does not implement"
            )
    if rotated := next((key for key in metadata.values if ".hadamard." in key), None):
        raise UnsupportedError(f"{metadata.where} has {rotated}: its weights are rotated, which zoo does not undo")
    if isinstance(keys.value("attention.head_count_kv"), list) or any(
        name.startswith(("v.", "mtp.")) for name in entries
    ):
        raise UnsupportedError(
            f"{metadata.where} is in Ollama's own layout, with the tower or sizes for each block in the model's file; "
            "use a GGUF file that llama.cpp's converter made"
        )
    if "cls.output.weight" in entries:
        raise UnsupportedError(
            f"{metadata.where} has cls.output.weight: it is a reranker; load its safetensors checkpoint"
        )
    if "rope_freqs.weight" in entries:
        raise UnsupportedError(f'{metadata.where} has rope_freqs.weight, for the rope type "llama3", which zoo lacks')
    if "token_embd.weight" not in entries:
        raise CheckpointError(f"{metadata.where} lacks token_embd.weight; is it a whole model?")
    blocks = keys.integer("block_count")
    depth = blocks - keys.integer("nextn_predict_layers", 0, least=0)
    if not 0 < depth <= blocks <= min(_MOST_BLOCKS, len(entries)):
        metadata.refuse(keys("block_count"), "the number of blocks whose tensors it has")
    width, heads = keys.integer("embedding_length"), keys.integer("attention.head_count")
    head_dim = keys.integer("attention.key_length", max(1, width // heads))
    if keys.integer("attention.value_length", head_dim) != head_dim:
        metadata.refuse(keys("attention.value_length"), f"that of the keys, {head_dim}")
    settings = {
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": keys.integer("feed_forward_length", 0, least=0) or None,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.integer("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.integer("context_length"),
        "rms_norm_eps": as_written(metadata.number(keys("attention.layer_norm_rms_epsilon"))),
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": any(name.endswith(("attn_q.bias", "attn_qkv.bias")) for name in entries),
        "mlp_bias": any(name.endswith("ffn_up.bias") for name in entries),
        "rope_parameters": _rope(keys, head_dim),
    }
    if pooling := keys.value("pooling_type"):
        settings["gguf_pooling_type"] = pooling  # for `embed`
    if keys.architecture.endswith("moe"):
        settings |= _experts(keys, depth, entries)
    elif keys.value("expert_count"):
        raise UnsupportedError(f"{metadata.where} is a {keys.architecture} with experts, which zoo does not run")
    if keys.architecture.startswith("qwen35"):
        settings |= _delta_rule(keys, depth) | {"mtp_num_hidden_layers": blocks - depth}
    if warn and (unknown := keys.unseen()):
        warnings.warn(
            f"{metadata.where} has settings that zoo does not know or use: {', '.join(unknown)}", stacklevel=1
        )
    return {key: value for key, value in settings.items() if value is not None}


def _rope(keys: _Keys, head_dim: int) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": keys.metadata.number(keys("rope.freq_base"), 10_000)}
    if (turned := keys.integer("rope.dimension_count", head_dim)) != head_dim or keys.architecture.startswith("qwen35"):
        rope["partial_rotary_factor"] = turned / head_dim
    if sections := keys.metadata.integers(keys("rope.dimension_sections")):
        rope |= {"mrope_section": list(sections[:3]), "mrope_interleaved": True}
    if keys.value("rope.scaling.type") == "yarn":
        given = {name: keys.value(f"rope.scaling.{key}") for key, name in _YARN.items()}
        rope |= {"rope_type": "yarn"} | {name: value for name, value in given.items() if value is not None}
    return rope


def _experts(keys: _Keys, depth: int, entries: Mapping[str, Entry]) -> dict[str, Any]:
    return {
        "num_experts": keys.integer("expert_count"),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length", 0, least=0) or None,
        "norm_topk_prob": True,  # The file cannot say otherwise, and llama.cpp always renormalises.
        "mlp_only_layers": [index for index in range(depth) if f"blk.{index}.ffn_up.weight" in entries],
    }


def _delta_rule(keys: _Keys, depth: int) -> dict[str, Any]:
    interval, value_heads = keys.integer("full_attention_interval", 4), keys.integer("ssm.time_step_rank")
    recurrent = keys.value("attention.recurrent_layers") or [(index + 1) % interval for index in range(depth)]
    if not isinstance(recurrent, list):
        keys.metadata.refuse(keys("attention.recurrent_layers"), "a list")
    return {
        "layer_types": ["linear_attention" if is_linear else "full_attention" for is_linear in recurrent[:depth]],
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_value_head_dim": keys.integer("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
    }


def tower_objection(tower: Fields, model: Fields) -> str | None:
    """Why this mmproj cannot belong to this model, or None if it can."""
    architecture = architecture_of(model)
    kind = tower.text("clip.projector_type", tower.text("clip.vision.projector_type", "nothing"))
    if MODEL_TYPES[architecture][1] is None:
        return f"a {architecture} model has no tower"
    if kind != "qwen3vl_merger":
        return f"its projector is {kind}, and not qwen3vl_merger"
    ours, theirs = model.integer(f"{architecture}.embedding_length"), tower.integer("clip.vision.projection_dim")
    if ours != theirs:
        return f"its features are {theirs} wide, and the model is {ours} wide"
    levels = model.integer(f"{architecture}.n_deepstack_layers", 0, least=0)
    return None if len(deepstack_blocks(tower)) == levels else f"the model takes {levels} deepstack levels"


def deepstack_blocks(tower: Fields) -> list[int]:
    flags = tower.values.get("clip.vision.is_deepstack_layers") or []
    if not isinstance(flags, list):
        tower.refuse("clip.vision.is_deepstack_layers", "a list")
    return [index for index, flag in enumerate(flags) if flag]


def vision_settings(tower: Fields, tensor_names: Collection[str], tokens: list[str]) -> dict[str, Any]:
    """What a tower adds to config.json."""
    patch, depth = tower.integer("clip.vision.patch_size"), tower.integer("clip.vision.block_count")
    if depth > len(tensor_names):
        tower.refuse("clip.vision.block_count", "the number of blocks whose tensors it has")
    if missing := [token for token in _TOKENS.values() if token not in tokens]:
        raise CheckpointError(f"the model's vocabulary lacks {missing[0]}, so it cannot use {tower.where}")
    return {key: tokens.index(token) for key, token in _TOKENS.items()} | {
        "vision_config": {
            "depth": depth,
            "hidden_size": tower.integer("clip.vision.embedding_length"),
            "intermediate_size": tower.integer("clip.vision.feed_forward_length"),
            "num_heads": tower.integer("clip.vision.attention.head_count"),
            "out_hidden_size": tower.integer("clip.vision.projection_dim"),
            "patch_size": patch,
            "temporal_patch_size": 2,
            "spatial_merge_size": tower.integer("clip.vision.spatial_merge_size", 2),
            "num_position_embeddings": (tower.integer("clip.vision.image_size") // patch) ** 2,
            "deepstack_visual_indexes": deepstack_blocks(tower),
        }
    }
