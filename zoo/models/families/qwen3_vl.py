"""Qwen3-VL: a vision tower in front of Qwen3's decoder, dense or with experts.

The tower's features replace the embeddings of the image tokens, and those of three earlier tower blocks are added to
the same tokens after the decoder's first three blocks (deepstack, in `layers/decoder.py`). Positions have three axes
(`positions.py`), which the rotary frequencies follow in turn (`layers/rope.py`).
"""

from zoo.kernels.table import KernelChoice
from zoo.models.config import Config
from zoo.models.config.family import Family, hub_ids, register
from zoo.models.families.qwen3 import build_decoder
from zoo.models.layers.decoder import VisionLanguageModel
from zoo.models.network import Network


class Qwen3VL(Network):
    """Called like `Qwen3`. `network.tower(patches, grids)` gives the features for `Batch.visual`."""

    def __init__(self, config: Config, kernels: KernelChoice = "auto") -> None:
        super().__init__(config, kernels)
        self.model = VisionLanguageModel(config, self.kernels, build_decoder(config, self.kernels))


_NAMES = [f"Qwen3-VL-{size}" for size in ("2B", "4B", "8B", "32B", "30B-A3B", "235B-A22B")]
_THINKING = [*(f"{name}-Thinking" for name in _NAMES), "Qwen3-VL-30B-A3B-Thinking-FP8"]
_RETRIEVAL = [f"Qwen3-VL-{kind}-{size}" for kind in ("Embedding", "Reranker") for size in ("2B", "8B")]
_ROPE = {"rope_theta": 500_000, "mrope_section": (24, 20, 20)}
register(
    Family(
        "qwen3_vl",
        Qwen3VL,
        "Qwen3VLForConditionalGeneration",
        short_names=hub_ids("Qwen", _NAMES, "-Instruct") | hub_ids("Qwen", _THINKING + _RETRIEVAL),
        defaults={**_ROPE, "head_dim": 128},
        vision=True,
    )
)
register(
    Family(
        "qwen3_vl_moe",
        Qwen3VL,
        "Qwen3VLMoeForConditionalGeneration",
        defaults=_ROPE,
        fixed={"norm_topk_prob": True, "shared_expert_intermediate_size": 0},
        experts="transposed",
        vision=True,
    )
)
