"""The images and videos of a prompt, decoded and scaled within their limits."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from zoo.errors import InputError, UnsupportedError
from zoo.fields import Folder
from zoo.inputs.frames import choose
from zoo.inputs.image_files import MAX_SOURCE_PIXELS, read_image
from zoo.inputs.parts import MediaPart
from zoo.inputs.patches import Patcher, Picture
from zoo.inputs.pixel_settings import PixelSettings
from zoo.inputs.rows import Patches
from zoo.inputs.sources import describe
from zoo.memory.room import Room
from zoo.models.config import Config
from zoo.models.positions import IMAGE, VIDEO

_SLOW_TOKENS = 2000  # A full-HD frame. The tower's attention grows with the square of this.
_logger = logging.getLogger("zoo")


@dataclass(frozen=True)
class MediaLimits:
    """What a server allows, whatever a part's options say."""

    pixels: float = math.inf  # in one picture before scaling, and in all of a prompt's after
    frame_pixels: float = math.inf  # in one image or frame after scaling
    frames: float = math.inf  # of one video
    require_wanted: Callable[[], None] | None = None  # raises if nobody waits for the pixels any more


class PictureReader:
    def __init__(self, config: Config, folder: Folder | None, max_pixels: int | None, room: Room) -> None:
        self._context_length = config.context_length
        self._room = room
        self._may_warn_of_size = max_pixels is None
        self._patchers = {
            noun: Patcher(config.vision, PixelSettings.read(folder, config.vision, noun), max_pixels)
            for noun in ("image", "video")
            if config.vision
        }
        if max_pixels is not None:
            self.require_patcher("image")

    def read(self, part: MediaPart, limits: MediaLimits, pixels_left: float) -> Picture:
        """Decodes and scales a part, which may then have `pixels_left`."""
        patcher = self.require_patcher(part.noun)
        name = describe(part.source, part.noun)
        if patcher.settings.refusal:
            raise UnsupportedError(patcher.settings.refusal)
        patcher.sizer.check(part.sizing)
        if (part.sizing.max_pixels or 0) > limits.frame_pixels >= (part.sizing.min_pixels or 0):
            part = replace(part, sizing=replace(part.sizing, max_pixels=int(limits.frame_pixels)))
        frames = 1
        token_pixels = patcher.token_side**2 * (patcher.vision.temporal_patch_size if part.noun == "video" else 1)

        def check_size(nbytes: int, source_pixels: int = 0, scaled_pixels: int = 0) -> None:
            if limits.require_wanted:
                limits.require_wanted()
            if source_pixels > limits.pixels or scaled_pixels > pixels_left:
                raise InputError(f"{name} takes the prompt past the limit of {limits.pixels:,} pixels; scale it down")
            if scaled_pixels > frames * limits.frame_pixels:
                raise InputError(
                    f"the options of {name} ask for more than {limits.frame_pixels:,} pixels (--max-pixels)"
                )
            # Options can ask for any size. A picture of a moderate one is refused later, with the prompt's length.
            if scaled_pixels > max(MAX_SOURCE_PIXELS, self._context_length * token_pixels):
                raise InputError(
                    f"{name} would be {scaled_pixels // token_pixels:,} tokens, and the model's context holds "
                    f"{self._context_length:,}; ask for fewer pixels or frames"
                )
            self._room.on_host.expect(nbytes, f"decoding {name}")

        if part.noun == "image":
            picture = patcher.image(read_image(part.source, check_size), part.sizing, check_size)
            advice = f"max_pixels={1000 * patcher.token_side**2} (--max-pixels) would keep it within 1,000"
        else:
            clip = choose(part.source, part.selection, patcher.settings.rate, check_size)
            if len(clip.indices) > limits.frames:
                raise InputError(
                    f"{name} would give {len(clip.indices):,} frames, and the limit is {limits.frames:,} (--max-frames)"
                )
            frames = len(clip.indices) + -len(clip.indices) % patcher.vision.temporal_patch_size
            picture = patcher.video(clip, part.sizing, check_size)
            advice = "max_pixels (--max-pixels) or num_frames (--num-frames) would make it smaller"
        tokens = picture.tokens * picture.grid[0]
        if self._may_warn_of_size and not part.sizing.asks_for_a_size and tokens > _SLOW_TOKENS:
            self._may_warn_of_size = False
            _logger.warning(f"{name} becomes {tokens:,} tokens, which is slow; {advice}")
        return picture

    def patches(self, picture: Picture) -> Patches:
        noun, kind = ("video", VIDEO) if picture.times else ("image", IMAGE)
        with self._room.on_host.hold(picture.pixels.numel() * (8 if picture.times else 12), f"this {noun}"):
            return Patches(kind, self.require_patcher(noun).patches(picture), picture.grid)

    def require_patcher(self, noun: str) -> Patcher:
        if not self._patchers:
            raise InputError(
                f"this model reads only text; for {noun}s load one with a vision tower, such as Qwen3-VL-2B"
            )
        return self._patchers[noun]
