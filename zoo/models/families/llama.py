"""Llama, as SmolLM2 uses it."""

from zoo.models.families.qwen3 import Qwen3


class Llama(Qwen3):
    """Qwen3's decoder without the norm on query and key heads."""

    qk_norm = False
