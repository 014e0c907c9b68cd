"""Qwen3-VL: a vision tower in front of Qwen3's decoder.

The tower's features replace the embeddings of the image tokens, and those of three earlier tower blocks are added to
the same tokens after the decoder's first three blocks (deepstack, in `layers/decoder.py`). Positions have three axes
(`positions.py`), which the rotary frequencies follow in turn (`layers/rope.py`).
"""

from torch import nn

from zoo.errors import InputError
from zoo.kernels.table import KernelChoice
from zoo.models.config import Config
from zoo.models.layers.decoder import Decoder, Network
from zoo.models.layers.vision import VisionTower
from zoo.models.qwen3 import build_decoder


class VisionLanguageModel(nn.Module):
    def __init__(self, visual: VisionTower, language_model: Decoder) -> None:
        super().__init__()
        self.visual, self.language_model = visual, language_model


class Qwen3VL(Network):
    """Called like `Qwen3`. `network.tower(patches, grids)` gives the features for `Batch.visual`."""

    def __init__(self, config: Config, kernels: KernelChoice = "auto") -> None:
        super().__init__(config, kernels)
        if config.vision is None:
            raise InputError(f'Qwen3VL needs a config with a vision tower, not one of type "{config.model_type}"')
        self.model = VisionLanguageModel(VisionTower(config.vision, self.kernels), build_decoder(config, self.kernels))

    @property
    def decoder(self) -> Decoder:
        return self.model.language_model

    @property
    def tower(self) -> VisionTower:
        return self.model.visual
