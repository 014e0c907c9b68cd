"""Qwen3-VL: a vision tower in front of Qwen3's decoder, dense or with experts.

The tower's features replace the embeddings of the image tokens, and those of three earlier tower blocks are added to
the same tokens after the decoder's first three blocks (deepstack, in `layers/decoder.py`). Positions have three axes
(`positions.py`), which the rotary frequencies follow in turn (`layers/rope.py`).
"""

from zoo.kernels.table import KernelChoice
from zoo.models.config import Config
from zoo.models.families.qwen3 import build_decoder
from zoo.models.layers.decoder import Network, VisionLanguageModel


class Qwen3VL(Network):
    """Called like `Qwen3`. `network.tower(patches, grids)` gives the features for `Batch.visual`."""

    def __init__(self, config: Config, kernels: KernelChoice = "auto") -> None:
        super().__init__(config, kernels)
        self.model = VisionLanguageModel(config, self.kernels, build_decoder(config, self.kernels))
