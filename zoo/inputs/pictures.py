"""The images and videos of a prompt, decoded and scaled within their limits."""

import logging

from zoo.errors import InputError
from zoo.fields import Folder
from zoo.inputs.frames import choose
from zoo.inputs.image_files import read_image
from zoo.inputs.parts import MediaPart
from zoo.inputs.patches import Patcher, Picture
from zoo.inputs.rows import Patches
from zoo.inputs.sources import describe
from zoo.models.config import Config
from zoo.models.positions import IMAGE, VIDEO
from zoo.transforms.budget import Budget

_SLOW_TOKENS = 2000  # A full-HD frame. The tower's attention grows with the square of this.
_logger = logging.getLogger("zoo")


class PictureReader:
    def __init__(self, config: Config, folder: Folder | None, max_pixels: int | None, budget: Budget) -> None:
        self._max_pixels, self._budget, self._hinted = max_pixels, budget, False
        self._patchers = {
            noun: Patcher.read(folder, config.vision, noun) for noun in ("image", "video") if config.vision
        }
        if max_pixels is not None:
            self.require_patcher("image").check_budget(max_pixels)

    def read(self, part: MediaPart, most_pixels: float, room: float) -> Picture:
        """It may have `most_pixels` as it is given, and `room` once it is scaled."""
        patcher = self.require_patcher(part.noun)
        name = describe(part.source, part.noun)

        def expect(count: int, given: int = 0, scaled: int = 0) -> None:
            if given > most_pixels or scaled > room:
                raise InputError(f"{name} takes the prompt past the limit of {most_pixels:,} pixels; scale it down")
            self._budget.on_host.expect(count, f"decoding {name}")

        chosen = self._max_pixels if part.max_pixels is None else patcher.check_budget(part.max_pixels)
        if part.noun == "image":
            picture = patcher.image(read_image(part.source, expect), chosen or patcher.max_pixels)
            cure = f"max_pixels={1000 * patcher.token_side**2} (--max-pixels) would keep it within 1,000"
        else:
            total = patcher.max_pixels
            if part.total_pixels is not None:
                total = patcher.check_budget(part.total_pixels, "total_pixels")
            picture = patcher.video(choose(part.source, part.selection, patcher.rate, expect), chosen, total, expect)
            cure = "max_pixels (--max-pixels) or num_frames (--num-frames) would make it smaller"
        expect(0, scaled=picture.pixels[:, 0].numel())
        tokens = picture.tokens * picture.grid[0]
        if chosen is None and part.total_pixels is None and tokens > _SLOW_TOKENS and not self._hinted:
            self._hinted = True
            _logger.warning(f"{name} becomes {tokens:,} tokens, which is slow; {cure}")
        return picture

    def patches(self, picture: Picture) -> Patches:
        noun, kind = ("video", VIDEO) if picture.times else ("image", IMAGE)
        with self._budget.on_host.hold(picture.pixels.numel() * (8 if picture.times else 12), f"this {noun}"):
            return Patches(kind, self.require_patcher(noun).patches(picture), picture.grid)

    def require_patcher(self, noun: str) -> Patcher:
        if not self._patchers:
            raise InputError(
                f"this model reads only text; for {noun}s load one with a vision tower, such as Qwen3-VL-2B"
            )
        return self._patchers[noun]
