"""From an image or a video to the vision tower's input, with the same pixels as transformers' processor."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor

from zoo.errors import InputError, UnsupportedError
from zoo.fields import Fields, Folder
from zoo.inputs.frames import Clip, FrameRate
from zoo.inputs.sources import Expect
from zoo.inputs.video_files import Pixels
from zoo.models.config import VisionConfig
from zoo.models.layers.vision import Grid

MAX_RATIO = 200
# The file with the settings, and the pixel limits of every published checkpoint.
_PUBLISHED = {
    "image": ("preprocessor_config.json", 256 * 256, 4096 * 4096),
    "video": ("video_preprocessor_config.json", 64 * 64, 24 * 1024 * 1024),
}


@dataclass(frozen=True)
class Picture:
    """An image or a video at the size that the model sees. As patches it would take four or eight times the memory."""

    pixels: Tensor  # uint8 [frames, 3, height, width]: one frame, or whole groups of them
    grid: Grid
    tokens: int  # of each group
    times: tuple[float, ...] = ()  # of each group of a video


@dataclass(frozen=True)
class Patcher:
    """The settings for images or for videos, whose pixel limits are for all frames together."""

    vision: VisionConfig
    min_pixels: int
    max_pixels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rate: FrameRate

    @classmethod
    def read(cls, folder: Folder | None, vision: VisionConfig, noun: str) -> Self:
        file, least, most = _PUBLISHED[noun]
        fields = Fields({}, "the defaults")
        if folder:
            fields = Fields.read(folder / "processor_config.json", optional=True).section(f"{noun}_processor")
            if not fields.values:
                fields = Fields.read(folder / file, optional=True)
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
            values = fields.values.get(key) or (0.5, 0.5, 0.5)
            if not isinstance(values, (list, tuple)) or [type(value) in (int, float) for value in values] != [True] * 3:
                fields.refuse(key, "three numbers")
            return tuple(values)

        size = fields.section("size")
        least = size.integer("shortest_edge", size.integer("min_pixels", least))
        most = size.integer("longest_edge", size.integer("max_pixels", most))
        if noun == "image":  # transformers reads these two for images alone.
            least, most = fields.integer("min_pixels", least), fields.integer("max_pixels", most)
        frames = fields.integer("min_frames", FrameRate.least), fields.integer("max_frames", FrameRate.most)
        rate = FrameRate(fields.number("fps", FrameRate.fps), *frames)
        return cls(vision, least, most, channels("image_mean"), channels("image_std"), rate)

    @property
    def token_side(self) -> int:
        return self.vision.patch_size * self.vision.spatial_merge_size

    def check_budget(self, pixels: object, option: str = "max_pixels") -> int:
        if isinstance(pixels, bool) or not isinstance(pixels, (int, np.integer)) or pixels < self.token_side**2:
            raise InputError(
                f"{option} must be an integer of at least {self.token_side**2} (one token), not {pixels!r}"
            )
        return int(pixels)

    def fit(self, height: int, width: int, max_pixels: int, frames: int = 1) -> tuple[int, int]:
        """The nearest size in whole tokens that keeps the proportions and all frames within the pixel limits."""
        if max(height, width) > MAX_RATIO * min(height, width):
            raise InputError(
                f"an image of {width} x {height} is too thin: the limit is {MAX_RATIO} to 1; crop or pad it"
            )
        side, least = self.token_side, min(self.min_pixels, max_pixels)
        if frames > 1 and min(height, width) < side:
            growth = side / min(height, width)
            height, width = int(height * growth), int(width * growth)
        rows, columns, area = round(height / side), round(width / side), frames * height * width
        if frames * rows * columns * side**2 < least:
            growth = math.sqrt(least / area)
            rows, columns = math.ceil(height * growth / side), math.ceil(width * growth / side)
        if frames * rows * columns * side**2 > max_pixels:
            excess, tokens = math.sqrt(area / max_pixels), max_pixels // (frames * side**2)
            rows, columns = (max(1, min(tokens, math.floor(length / excess / side))) for length in (height, width))
        return rows * side, columns * side

    def image(self, image: Image.Image, max_pixels: int) -> Picture:
        return self._picture(_resize(np.asarray(image), self.fit(image.height, image.width, max_pixels))[None], ())

    def video(self, clip: Clip, frame_pixels: int | None, total_pixels: int, expect: Expect) -> Picture:
        """Each frame is scaled as it is decoded. The last is repeated to fill its group."""
        group = self.vision.temporal_patch_size
        short = -len(clip.indices) % group
        indices, times = clip.indices + clip.indices[-1:] * short, clip.times + clip.times[-1:] * short
        budget = min(total_pixels, frame_pixels * len(indices)) if frame_pixels else total_pixels
        wanted, size, scaled = sorted(set(indices)), None, dict[int, Tensor]()
        for index, frame in zip(wanted, clip.read(wanted), strict=True):
            size = size or self.fit(frame.shape[0], frame.shape[1], budget, len(indices))
            if not scaled:
                expect(8 * frame.nbytes, scaled=len(indices) * math.prod(size))
            scaled[index] = _resize(frame, size)
        expect(len(indices) * scaled[indices[0]].nbytes)
        middles = tuple((times[first] + times[first + group - 1]) / 2 for first in range(0, len(times), group))
        return self._picture(torch.stack([scaled[index] for index in indices]), middles)

    def _picture(self, pixels: Tensor, times: tuple[float, ...]) -> Picture:
        (height, width), patch = pixels.shape[2:], self.vision.patch_size
        grid = (len(times) or 1, height // patch, width // patch)
        return Picture(pixels, grid, height * width // self.token_side**2, times)

    def patches(self, picture: Picture) -> Tensor:
        """fp32 [patches, values], square by square. A still picture fills every frame of a patch."""
        mean, std = (torch.tensor(x, device="cpu")[:, None, None] * 255 for x in (self.mean, self.std))
        side, patch, group = self.vision.spatial_merge_size, self.vision.patch_size, self.vision.temporal_patch_size
        return rearrange(
            picture.pixels.float().sub_(mean).div_(std).expand(picture.grid[0] * group, -1, -1, -1),
            "(g t) c (h y p) (w x q) -> (g h w y x) (c t p q)",
            t=group, y=side, x=side, p=patch, q=patch,
        )  # fmt: skip


def _resize(frame: Pixels, size: tuple[int, int]) -> Tensor:
    """On uint8, as transformers does. Pillow rounds otherwise."""
    pixels = torch.from_numpy(np.array(frame, order="C")).permute(2, 0, 1)
    return pixels if size == frame.shape[:2] else F.interpolate(pixels[None], size, mode="bicubic", antialias=True)[0]
