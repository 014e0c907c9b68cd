"""The size at which the model sees a picture: from the part's options, or else from the checkpoint's settings."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

from zoo.errors import InputError
from zoo.inputs.frames import Clip
from zoo.inputs.pixel_settings import PixelSettings
from zoo.inputs.selection import is_number

QWEN_SIZE_OPTIONS = ("min_pixels", "resized_height", "resized_width")
SIZE_OPTIONS = ("max_pixels", "total_pixels", *QWEN_SIZE_OPTIONS, "detail", "do_resize")
MAX_RATIO = 200

Size = tuple[int, int]  # height and width

DETAILS = ("auto", "low", "medium", "high", "original")
_LOW_DETAIL_TOKENS = 85  # What OpenAI's models spend on such a picture.
# The least and the most tokens that qwen-vl-utils gives an image and a frame, and the most for a whole video.
_QWEN_IMAGE_TOKENS, _QWEN_FRAME_TOKENS, _QWEN_VIDEO_TOKENS = (4, 16384), (128, 768), 115_200
_HEADROOM = 1.05  # Both qwen-vl-utils and transformers keep a frame's upper limit this far above the lower one.


@dataclass(frozen=True)
class Sizing:
    """The options of a part that bear on its size. `min_pixels` and `max_pixels` are for each frame of a video."""

    max_pixels: Any = None
    total_pixels: Any = None
    min_pixels: Any = None
    resized_height: Any = None
    resized_width: Any = None
    detail: Any = None
    do_resize: Any = None
    qwen_rules: bool = False  # whether the limits mean what they do in qwen-vl-utils

    def __post_init__(self) -> None:
        for name in ("max_pixels", "total_pixels", *QWEN_SIZE_OPTIONS):
            value, least = getattr(self, name), int(name != "min_pixels")
            if value is not None and not (is_number(value) and least <= value <= 2**63):
                raise InputError(f"{name} must be a positive number of pixels, not {value!r:.60}")
        if (self.resized_height is None) != (self.resized_width is None):
            raise InputError("resized_height and resized_width go together; give both")
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise InputError(f"min_pixels ({self.min_pixels:,}) is above max_pixels ({self.max_pixels:,})")
        if isinstance(self.detail, str):
            object.__setattr__(self, "detail", self.detail.lower())
        if self.detail is not None and not (isinstance(self.detail, str) and self.detail in DETAILS):
            raise InputError(f"detail must be one of {', '.join(DETAILS)}, not {self.detail!r:.60}")
        if not isinstance(self.do_resize, bool | None):
            raise InputError(f"do_resize must be true or false, not {self.do_resize!r:.60}")
        if self.do_resize is False and self.asks_for_a_size:
            raise InputError("do_resize=False keeps the size, so the part cannot have options that change it")

    @property
    def asks_for_a_size(self) -> bool:
        limits = (self.max_pixels, self.total_pixels, self.min_pixels, self.resized_height)
        return self.detail == "low" or any(limit is not None for limit in limits)


@dataclass(frozen=True)
class Sizer:
    """Finds sizes in whole tokens, which are squares of `side` pixels."""

    settings: PixelSettings
    side: int
    default_max_pixels: int | None  # the model's own limit for an image or a frame, which a part's replaces

    def __post_init__(self) -> None:
        self._check_limit(self.default_max_pixels, "max_pixels")

    def check(self, sizing: Sizing) -> None:
        self._check_limit(sizing.max_pixels, "max_pixels")
        self._check_limit(sizing.total_pixels, "total_pixels")

    def _check_limit(self, pixels: object, option: str) -> None:
        if pixels is not None and not (is_number(pixels) and pixels >= self.side**2):
            raise InputError(f"{option} must be an integer of at least {self.side**2} (one token), not {pixels!r}")

    def of_image(self, given: Size, sizing: Sizing) -> Size:
        pixel_limit, settings = self._frame_limit(sizing), self.settings
        if sizing.resized_height:
            return self._exact(sizing, 1)
        if self._keeps_size(sizing):
            return self._unchanged(given)
        if sizing.min_pixels is not None:
            most = pixel_limit or max(settings.max_pixels, sizing.min_pixels)
            return _fit_as_qwen(given, self.side, min(sizing.min_pixels, most), most)
        if pixel_limit:
            return _fit_within(given, self.side, settings.min_pixels, pixel_limit)
        return _fit(given, self.side, settings.min_pixels, settings.max_pixels)

    def of_video(self, given: Size, sizing: Sizing, clip: Clip, frames: int) -> Size:
        """`frames` counts those that are repeated to fill the last group too."""
        pixel_limit, settings, side = self._frame_limit(sizing), self.settings, self.side
        if sizing.resized_height:
            return self._exact(sizing, frames)
        if self._keeps_size(sizing, already_scaled=clip.scaled_by_qwen and not any(length % side for length in given)):
            return self._unchanged(given)
        if sizing.qwen_rules and sizing.asks_for_a_size:
            return self._of_qwen_video(given, sizing, clip.listed, frames)
        total = int(sizing.total_pixels or settings.max_pixels)
        if settings.frame_tokens:
            share = min(settings.frame_tokens * side**2, total // len(clip.indices))
            capped = max(share, int(settings.min_pixels * _HEADROOM)) * len(clip.indices)
            total = min(total, capped) if sizing.total_pixels else capped
        _check_ratio(given)
        if min(given) < side:
            growth = side / min(given)
            given = int(given[0] * growth), int(given[1] * growth)
        if pixel_limit or sizing.total_pixels:
            return _fit_within(given, side, settings.min_pixels, min(total, (pixel_limit or total) * frames), frames)
        return _fit(given, side, settings.min_pixels, total, frames)

    def _of_qwen_video(self, given: Size, sizing: Sizing, listed: bool, frames: int) -> Size:
        """In qwen-vl-utils, `total_pixels` counts each pair of frames once."""
        token, pixel_limit = self.side**2, self._frame_limit(sizing)
        if listed:  # It first sizes each frame of a list as an image, in squares of two tokens a side.
            most = sizing.max_pixels or _QWEN_IMAGE_TOKENS[1] * 4 * token
            least = _QWEN_IMAGE_TOKENS[0] * 4 * token if sizing.min_pixels is None else sizing.min_pixels
            given = _fit_as_qwen(given, 2 * self.side, min(least, most), most)
        least = _QWEN_FRAME_TOKENS[0] * token if sizing.min_pixels is None else sizing.min_pixels
        share = (sizing.total_pixels or _QWEN_VIDEO_TOKENS * token) / frames * 2
        most = max(min(_QWEN_FRAME_TOKENS[1] * token, share), int(least * _HEADROOM))
        if sizing.max_pixels and min(sizing.max_pixels, given[0] * given[1]) > most == _QWEN_FRAME_TOKENS[1] * token:
            message = f"as in qwen-vl-utils, a frame has at most {most:,} pixels, unless min_pixels is higher"
            warnings.warn(message, stacklevel=1)
        if pixel_limit and pixel_limit < least:  # qwen-vl-utils fails here.
            return _fit_within(given, self.side, 0, pixel_limit)
        return _fit_as_qwen(given, self.side, least, min(most, pixel_limit or most))

    def _frame_limit(self, sizing: Sizing) -> int | None:
        """The most pixels that the user allows an image or a frame."""
        pixel_limit = sizing.max_pixels
        if pixel_limit is None and self.default_max_pixels:
            pixel_limit = max(self.default_max_pixels, sizing.min_pixels or 0)
        if sizing.detail == "low":
            pixel_limit = min(pixel_limit or math.inf, _LOW_DETAIL_TOKENS * self.side**2)
        return None if pixel_limit is None else int(pixel_limit)

    def _keeps_size(self, sizing: Sizing, already_scaled: bool = False) -> bool:
        if sizing.do_resize is not None:
            return not sizing.do_resize
        return (already_scaled or not self.settings.resize) and not (sizing.asks_for_a_size or self.default_max_pixels)

    def _unchanged(self, given: Size) -> Size:
        if any(length % self.side for length in given):
            raise InputError(
                f"do_resize is off, so a picture's sides must be multiples of {self.side}, "
                f"and this one is {given[1]} x {given[0]}; give max_pixels to have it scaled"
            )
        return given

    def _exact(self, sizing: Sizing, frames: int) -> Size:
        least, most = (count * self.side**2 for count in _QWEN_IMAGE_TOKENS)
        size = _fit_as_qwen((sizing.resized_height, sizing.resized_width), self.side, least, most)
        limits = (sizing.max_pixels, sizing.detail == "low" and self._frame_limit(sizing))
        limit = min(filter(None, (*limits, (sizing.total_pixels or math.inf) / frames * 2)))
        if not (sizing.min_pixels or 0) <= size[0] * size[1] <= limit:
            warnings.warn("resized_height and resized_width set the size, whatever the part's limits", stacklevel=1)
        return size


def _check_ratio(size: Size) -> None:
    if max(size) > MAX_RATIO * min(size):
        raise InputError(
            f"an image of {size[1]} x {size[0]} is too thin: the limit is {MAX_RATIO} to 1; crop or pad it"
        )


def _fit(given: Size, side: int, least: float, most: float, frames: int = 1, shortest: int = 0) -> Size:
    """transformers' size: the nearest in whole tokens, scaled if all frames together are outside the limits.

    Rounding can take the result somewhat past `most`. Sides count as at least `shortest` tokens in the comparison.
    """
    _check_ratio(given)
    rows, columns = (max(shortest, round(length / side)) for length in given)
    area, rounded_area = frames * given[0] * given[1], frames * rows * columns * side**2
    if rounded_area > most:
        rows, columns = (math.floor(length / math.sqrt(area / most) / side) for length in given)
    elif rounded_area < least:
        rows, columns = (math.ceil(length * math.sqrt(least / area) / side) for length in given)
    return max(rows, 1) * side, max(columns, 1) * side


def _fit_as_qwen(given: Size, side: int, least: float, most: float) -> Size:
    return _fit(given, side, least, most, shortest=1)


def _fit_within(given: Size, side: int, least: int, pixel_limit: int, frames: int = 1) -> Size:
    """Like `_fit`, but never past `pixel_limit`, unless one token a frame already is."""
    height, width = _fit(given, side, min(least, pixel_limit), pixel_limit, frames)
    if frames * height * width <= pixel_limit:
        return height, width
    excess, tokens = math.sqrt(frames * given[0] * given[1] / pixel_limit), pixel_limit // (frames * side**2)
    rows, columns = (max(1, min(tokens, math.floor(length / excess / side))) for length in given)
    return rows * side, columns * side
