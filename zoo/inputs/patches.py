"""From a picture to the vision tower's input, with the same pixels as transformers' processor."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from einops import repeat
from PIL import Image
from torch import Tensor

from zoo.errors import InputError, UnsupportedError
from zoo.fields import Fields
from zoo.models.config import VisionConfig
from zoo.models.layers.vision import Grid

MAX_RATIO = 200


@dataclass(frozen=True)
class Picture:
    """A picture at the size that the model sees. As patches it would take eight times the memory."""

    pixels: Tensor  # uint8 [3, height, width]
    grid: Grid
    tokens: int


@dataclass(frozen=True)
class Patcher:
    """The defaults are those of every published Qwen3-VL checkpoint."""

    vision: VisionConfig
    min_pixels: int = 256 * 256
    max_pixels: int = 4096 * 4096
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)

    @classmethod
    def read(cls, folder: Path, vision: VisionConfig) -> Self:
        fields = Fields.read(folder / "processor_config.json", optional=True).section("image_processor")
        if not fields.values:
            fields = Fields.read(folder / "preprocessor_config.json", optional=True)
        sizes = {
            "patch_size": vision.patch_size,
            "temporal_patch_size": vision.temporal_patch_size,
            "merge_size": vision.spatial_merge_size,
        }
        for key, expected in sizes.items():
            if fields.integer(key, expected) != expected:
                fields.refuse(key, f"{expected}, as in config.json")
        standard = {
            "do_resize": True,
            "do_rescale": True,
            "do_normalize": True,
            "rescale_factor": 1 / 255,
            "resample": 3,
        }
        for key, value in standard.items():
            if key in fields and fields.values[key] != value:
                raise UnsupportedError(f'"{key}" in {fields.where} is {fields.values[key]!r}; zoo implements {value!r}')

        def channels(key: str) -> tuple[float, ...]:
            values = fields.values.get(key) or cls.mean
            if not isinstance(values, (list, tuple)) or [type(value) in (int, float) for value in values] != [True] * 3:
                fields.refuse(key, "three numbers")
            return tuple(values)

        size = fields.section("size")
        least = fields.integer("min_pixels", size.integer("shortest_edge", size.integer("min_pixels", cls.min_pixels)))
        most = fields.integer("max_pixels", size.integer("longest_edge", size.integer("max_pixels", cls.max_pixels)))
        return cls(vision, least, most, channels("image_mean"), channels("image_std"))

    @property
    def token_side(self) -> int:
        return self.vision.patch_size * self.vision.spatial_merge_size

    def check_budget(self, max_pixels: object) -> int:
        if (
            isinstance(max_pixels, bool)
            or not isinstance(max_pixels, (int, np.integer))
            or max_pixels < self.token_side**2
        ):
            raise InputError(
                f"max_pixels must be an integer of at least {self.token_side**2} (one token), not {max_pixels!r}"
            )
        return int(max_pixels)

    def fit(self, height: int, width: int, max_pixels: int) -> tuple[int, int]:
        """The nearest size in whole tokens that keeps the proportions and lies within the pixel limits."""
        if max(height, width) > MAX_RATIO * min(height, width):
            raise InputError(
                f"an image of {width} x {height} is too thin: the limit is {MAX_RATIO} to 1; crop or pad it"
            )
        side, least = self.token_side, min(self.min_pixels, max_pixels)
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 < least:
            growth = math.sqrt(least / (height * width))
            rows, columns = math.ceil(height * growth / side), math.ceil(width * growth / side)
        if rows * columns * side**2 > max_pixels:
            excess, tokens = math.sqrt(height * width / max_pixels), max_pixels // side**2
            rows, columns = (min(tokens, max(1, math.floor(length / excess / side))) for length in (height, width))
        return rows * side, columns * side

    def resize(self, image: Image.Image, max_pixels: int) -> Picture:
        height, width = self.fit(image.height, image.width, max_pixels)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        if (height, width) != (image.height, image.width):  # On uint8, as transformers does. Pillow rounds otherwise.
            pixels = F.interpolate(pixels[None], (height, width), mode="bicubic", antialias=True)[0]
        patch = self.vision.patch_size
        return Picture(pixels, (1, height // patch, width // patch), height * width // self.token_side**2)

    def patches(self, picture: Picture) -> Tensor:
        """fp32 [patches, values], square by square. A still picture fills every frame of a patch."""
        mean, std = (torch.tensor(x, device="cpu")[:, None, None] * 255 for x in (self.mean, self.std))
        side, patch = self.vision.spatial_merge_size, self.vision.patch_size
        return repeat(
            (picture.pixels.float() - mean) / std,
            "c (h y p) (w x q) -> (h w y x) (c t p q)",
            y=side, x=side, p=patch, q=patch, t=self.vision.temporal_patch_size,
        )  # fmt: skip
