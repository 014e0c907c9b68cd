"""From an image or a video to the vision tower's input, with the same pixels as transformers' processor."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor

from zoo.errors import InputError
from zoo.inputs.frames import Clip
from zoo.inputs.pixel_settings import PixelSettings
from zoo.inputs.sizing import Size, Sizer, Sizing
from zoo.inputs.sources import SizeCheck
from zoo.inputs.video_files import Pixels
from zoo.models.config import VisionConfig
from zoo.models.layers.vision import Grid

_SCALING_BYTES = 8  # For each scaled pixel: the result, and PyTorch's copy of it with four channels.


@dataclass(frozen=True)
class Picture:
    """An image or a video at the size that the model sees. As patches it would take four or eight times the memory."""

    pixels: Tensor  # uint8 [frames, 3, height, width]: one frame, or whole groups of them
    grid: Grid
    tokens: int  # of each group
    times: tuple[float, ...] = ()  # of each group of a video


class Patcher:
    """Scales and cuts either images or videos. `max_pixels` limits those whose part sets no limit."""

    def __init__(self, vision: VisionConfig, settings: PixelSettings, max_pixels: int | None) -> None:
        self.vision = vision
        self.settings = settings
        self.token_side = vision.patch_size * vision.spatial_merge_size
        self.sizer = Sizer(settings, self.token_side, max_pixels)

    def image(self, image: Image.Image, sizing: Sizing, check_size: SizeCheck) -> Picture:
        size = self.sizer.of_image((image.height, image.width), sizing)
        check_size(_SCALING_BYTES * math.prod(size), scaled_pixels=math.prod(size))
        if sizing.qwen_scaling:
            image = image.resize(size[::-1], Image.Resampling.BICUBIC)
        return self._picture(self._resize(np.asarray(image), size)[None], ())

    def video(self, clip: Clip, sizing: Sizing, check_size: SizeCheck) -> Picture:
        """Scales each frame as it is decoded, and repeats the last to fill its temporal patch."""
        group = self.vision.temporal_patch_size
        padding = -len(clip.indices) % group
        indices = clip.indices + clip.indices[-1:] * padding
        times = clip.times + [clip.times[-1] + clip.padding_step * (repeat + 1) for repeat in range(padding)]
        distinct = sorted(set(indices))
        scaled: dict[int, Tensor] = {}
        for index, frame in zip(distinct, clip.read(distinct), strict=True):
            shape = frame.shape[0], frame.shape[1]
            if not scaled:
                first = shape
                size = self.sizer.of_video(shape, sizing, clip, len(indices))
                check_size(
                    (16 if sizing.qwen_scaling else 8) * frame.nbytes, scaled_pixels=len(indices) * math.prod(size)
                )
                check_size(_SCALING_BYTES * math.prod(size))
            elif clip.listed and shape != first:
                # qwen-vl-utils takes a list of frames of several sizes, if all of them are scaled to one.
                same_size = sizing.qwen_rules and self.sizer.of_video(shape, sizing, clip, len(indices)) == size
                if not same_size:
                    raise InputError(f"frame {index} is {shape[1]} x {shape[0]}, and the first {first[1]} x {first[0]}")
            if sizing.qwen_scaling:
                scaled[index] = self._resize_like_qwen(frame, size, sizing, clip.listed)
            else:
                scaled[index] = self._resize(frame, size)
        check_size(len(indices) * scaled[indices[0]].nbytes)
        middles = tuple((times[start] + times[start + group - 1]) / 2 for start in range(0, len(times), group))
        return self._picture(torch.stack([scaled[index] for index in indices]), middles)

    def _resize(self, frame: Pixels, size: Size) -> Tensor:
        """Resizes in uint8 with PyTorch, as transformers does. Pillow rounds differently."""
        pixels = torch.from_numpy(np.array(frame, order="C")).permute(2, 0, 1)
        if size == frame.shape[:2]:
            return pixels
        mode = self.settings.filter
        return F.interpolate(pixels[None], size, mode=mode, antialias=mode != "nearest-exact")[0]

    def _resize_like_qwen(self, frame: Pixels, size: Size, sizing: Sizing, listed: bool) -> Tensor:
        """Resizes a video's frame in fp32. One from a list first passes through Pillow."""
        if listed:
            height, width = self.sizer.of_listed_frame((frame.shape[0], frame.shape[1]), sizing)
            frame = np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC))
        pixels = torch.from_numpy(np.array(frame, np.float32)).permute(2, 0, 1)[None]
        return F.interpolate(pixels, size, mode="bicubic", antialias=True)[0].clamp_(0, 255).round_().to(torch.uint8)

    def _picture(self, pixels: Tensor, times: tuple[float, ...]) -> Picture:
        height, width = pixels.shape[2:]
        patch = self.vision.patch_size
        grid = (len(times) or 1, height // patch, width // patch)
        return Picture(pixels, grid, height * width // self.token_side**2, times)

    def patches(self, picture: Picture) -> Tensor:
        """Returns fp32 [patches, values], one merged square after another. An image fills every frame of a patch."""
        settings = self.settings
        white = 1 / settings.rescale_factor
        mean, std = (torch.tensor(rgb, device="cpu")[:, None, None] * white for rgb in (settings.mean, settings.std))
        merge, patch, group = self.vision.spatial_merge_size, self.vision.patch_size, self.vision.temporal_patch_size
        levels = picture.pixels.float()
        values = levels.sub_(mean).div_(std) if settings.normalise else levels.mul_(settings.rescale_factor)
        return rearrange(
            values.expand(picture.grid[0] * group, -1, -1, -1),
            "(g t) c (h y p) (w x q) -> (g h w y x) (c t p q)",
            t=group, y=merge, x=merge, p=patch, q=patch,
        )  # fmt: skip
