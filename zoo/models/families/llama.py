"""Llama, as SmolLM2 uses it."""

from zoo.models.config.family import Family, hub_ids, register
from zoo.models.families.qwen3 import Qwen3


class Llama(Qwen3):
    """Qwen3's decoder without the norm on query and key heads."""

    qk_norm = False


_NAMES = hub_ids("HuggingFaceTB", ["SmolLM2-135M", "SmolLM2-360M", "SmolLM2-1.7B"], "-Instruct")
register(Family("llama", Llama, "LlamaForCausalLM", short_names=_NAMES, tokenizer_class="TokenizersBackend"))
