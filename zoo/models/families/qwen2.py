"""Qwen2 and Qwen2.5: Qwen3's decoder with a bias on queries, keys and values, and no norm on their heads."""

from zoo.models.config.family import Family, hub_ids, register
from zoo.models.families.qwen3 import Qwen3


class Qwen2(Qwen3):
    """Qwen2 and Qwen2.5, called like `Qwen3`."""

    qk_norm = False
    qkv_bias = True


_NAMES = [
    *(f"Qwen2.5-{size}" for size in ("0.5B", "1.5B", "3B", "7B", "14B", "32B", "72B")),
    *(f"Qwen2.5-Coder-{size}" for size in ("0.5B", "1.5B", "3B", "7B", "14B", "32B")),
]
register(
    Family(
        "qwen2",
        Qwen2,
        "Qwen2ForCausalLM",
        # The base models have the bare names, so the others keep their suffix.
        short_names=hub_ids("Qwen", [f"{name}{suffix}" for name in _NAMES for suffix in ("", "-Instruct")]),
        fixed={"attention_bias": False, "mlp_bias": False},
    )
)
