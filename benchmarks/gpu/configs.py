"""The configs of two published models, written out so that the report needs no files, and tiny versions of them."""

from typing import Any

_TOKENS = {"image_token_id": 5, "video_token_id": 6}
_PATCHES = {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 2304}
_ROPE = {"rope_type": "default", "mrope_interleaved": True}
_TOY = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}

_MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-VL-4B": {
        "model_type": "qwen3_vl", "tie_word_embeddings": True,
        "text_config": {
            "vocab_size": 151936, "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36,
            "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144,
            "rope_parameters": {**_ROPE, "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
        },
        "vision_config": {
            "depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2560,
            "deepstack_visual_indexes": [5, 11, 17], **_PATCHES,
        },
    },
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe", "tie_word_embeddings": False,
        "text_config": {
            "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "full_attention_interval": 4,
            "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 262144,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32,
            "linear_key_head_dim": 128, "linear_value_head_dim": 128,
            "num_experts": 256, "num_experts_per_tok": 8,
            "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
            "rope_parameters": {
                **_ROPE, "rope_theta": 1e7, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25,
            },
        },
        "vision_config": {
            "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 2048,
            "deepstack_visual_indexes": [], **_PATCHES,
        },
    },
}  # fmt: skip
_TOY_WHERE_PRESENT = {
    "intermediate_size": 32, "num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 4,
    "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16,
    "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
}  # fmt: skip


def config_of(name: str, toy: bool) -> dict[str, Any]:
    config = {**_MODELS[name], **_TOKENS}
    if toy:
        text = config["text_config"]
        config["text_config"] = text | _TOY | {key: size for key, size in _TOY_WHERE_PRESENT.items() if key in text}
        toy_vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 32, "out_hidden_size": 32}
        config["vision_config"] = config["vision_config"] | toy_vision | {"deepstack_visual_indexes": []}
    return config
