"""The size at which the model sees a picture: from the part's options, or else from the checkpoint's settings."""

import math
from dataclasses import dataclass
from typing import Any

from zoo.errors import InputError
from zoo.inputs.frames import Clip
from zoo.inputs.pixel_settings import PixelSettings
from zoo.inputs.selection import is_number
from zoo.inputs.warn import warn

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
    qwen_scaling: bool = False  # whether pixels are interpolated as in qwen-vl-utils, and not as in transformers

    def __post_init__(self) -> None:
        for name in ("max_pixels", "total_pixels", *QWEN_SIZE_OPTIONS):
            value = getattr(self, name)
            minimum = 0 if name == "min_pixels" else 1
            if value is not None and not (is_number(value) and minimum <= value <= 2**63):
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

    def of_image(self, original: Size, sizing: Sizing) -> Size:
        pixel_limit = self._frame_limit(sizing)
        if sizing.resized_height:
            return self._requested_size(sizing, 1)
        if self._keeps_size(sizing):
            return self._unchanged(original)
        if sizing.min_pixels is not None:
            max_pixels = pixel_limit or max(self.settings.max_pixels, sizing.min_pixels)
            return _qwen_smart_resize(original, self.side, min(sizing.min_pixels, max_pixels), max_pixels)
        if pixel_limit:
            return _resize_within(original, self.side, self.settings.min_pixels, pixel_limit)
        return _smart_resize(original, self.side, self.settings.min_pixels, self.settings.max_pixels)

    def of_video(self, original: Size, sizing: Sizing, clip: Clip, frames: int) -> Size:
        """Returns the size of every frame. `frames` includes those that are repeated to fill the last group."""
        pixel_limit = self._frame_limit(sizing)
        settings, side = self.settings, self.side
        if sizing.resized_height:
            return self._requested_size(sizing, frames)
        already_scaled = clip.scaled_by_qwen and not any(length % side for length in original)
        if self._keeps_size(sizing, already_scaled):
            return self._unchanged(original)
        if sizing.qwen_rules and sizing.asks_for_a_size:
            return self._of_qwen_video(original, sizing, clip.listed, frames)
        total = int(sizing.total_pixels or settings.max_pixels)
        if settings.frame_tokens:
            share = min(settings.frame_tokens * side**2, total // len(clip.indices))
            capped = max(share, int(settings.min_pixels * _HEADROOM)) * len(clip.indices)
            total = min(total, capped) if sizing.total_pixels else capped
        _check_ratio(original)
        if min(original) < side:
            growth = side / min(original)
            original = int(original[0] * growth), int(original[1] * growth)
        if pixel_limit or sizing.total_pixels:
            video_limit = min(total, (pixel_limit or total) * frames)
            return _resize_within(original, side, settings.min_pixels, video_limit, frames)
        return _smart_resize(original, side, settings.min_pixels, total, frames)

    def of_listed_frame(self, original: Size, sizing: Sizing) -> Size:
        """qwen-vl-utils first sizes each frame of a list as an image, in squares of two tokens a side."""
        square = 4 * self.side**2
        max_pixels = sizing.max_pixels or _QWEN_IMAGE_TOKENS[1] * square
        min_pixels = _QWEN_IMAGE_TOKENS[0] * square if sizing.min_pixels is None else sizing.min_pixels
        return _qwen_smart_resize(original, 2 * self.side, min(min_pixels, max_pixels), max_pixels)

    def _of_qwen_video(self, original: Size, sizing: Sizing, listed: bool, frames: int) -> Size:
        """Returns the frame size that qwen-vl-utils gives. Its `total_pixels` counts each pair of frames once."""
        token = self.side**2
        pixel_limit = self._frame_limit(sizing)
        if listed:
            original = self.of_listed_frame(original, sizing)
        min_pixels = _QWEN_FRAME_TOKENS[0] * token if sizing.min_pixels is None else sizing.min_pixels
        share = (sizing.total_pixels or _QWEN_VIDEO_TOKENS * token) / frames * 2
        max_pixels = max(min(_QWEN_FRAME_TOKENS[1] * token, share), int(min_pixels * _HEADROOM))
        at_cap = max_pixels == _QWEN_FRAME_TOKENS[1] * token
        if at_cap and sizing.max_pixels and min(sizing.max_pixels, math.prod(original)) > max_pixels:
            warn(f"as in qwen-vl-utils, a frame has at most {max_pixels:,} pixels, unless min_pixels is higher")
        if pixel_limit and pixel_limit < min_pixels:  # qwen-vl-utils fails here.
            return _resize_within(original, self.side, 0, pixel_limit)
        return _qwen_smart_resize(original, self.side, min_pixels, min(max_pixels, pixel_limit or max_pixels))

    def _frame_limit(self, sizing: Sizing) -> int | None:
        """Returns the most pixels that the user allows an image or a frame."""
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

    def _unchanged(self, original: Size) -> Size:
        if any(length % self.side for length in original):
            raise InputError(
                f"do_resize is off, so a picture's sides must be multiples of {self.side}, "
                f"and this one is {original[1]} x {original[0]}; give max_pixels to have it scaled"
            )
        return original

    def _requested_size(self, sizing: Sizing, frames: int) -> Size:
        min_pixels, max_pixels = (count * self.side**2 for count in _QWEN_IMAGE_TOKENS)
        size = _qwen_smart_resize((sizing.resized_height, sizing.resized_width), self.side, min_pixels, max_pixels)
        limits = (sizing.max_pixels, sizing.detail == "low" and self._frame_limit(sizing))
        limit = min(filter(None, (*limits, (sizing.total_pixels or math.inf) / frames * 2)))
        if not (sizing.min_pixels or 0) <= size[0] * size[1] <= limit:
            warn("resized_height and resized_width set the size, whatever the part's limits")
        return size


def _check_ratio(size: Size) -> None:
    if max(size) > MAX_RATIO * min(size):
        raise InputError(
            f"an image of {size[1]} x {size[0]} is too thin: the limit is {MAX_RATIO} to 1; crop or pad it"
        )


def _smart_resize(
    original: Size, side: int, min_pixels: float, max_pixels: float, frames: int = 1, shortest: int = 0
) -> Size:
    """Returns transformers' size: the nearest in whole tokens, scaled if all frames together are outside the limits.

    Rounding can take the result past `max_pixels`. Sides count as at least `shortest` tokens in the comparison.
    """
    _check_ratio(original)
    rows, columns = (max(shortest, round(length / side)) for length in original)
    area = frames * original[0] * original[1]
    rounded_area = frames * rows * columns * side**2
    if rounded_area > max_pixels:
        rows, columns = (math.floor(length / math.sqrt(area / max_pixels) / side) for length in original)
    elif rounded_area < min_pixels:
        rows, columns = (math.ceil(length * math.sqrt(min_pixels / area) / side) for length in original)
    return max(rows, 1) * side, max(columns, 1) * side


def _qwen_smart_resize(original: Size, side: int, min_pixels: float, max_pixels: float) -> Size:
    return _smart_resize(original, side, min_pixels, max_pixels, shortest=1)


def _resize_within(original: Size, side: int, min_pixels: int, pixel_limit: int, frames: int = 1) -> Size:
    """Like `_smart_resize`, but never past `pixel_limit`, unless one token a frame already is."""
    height, width = _smart_resize(original, side, min(min_pixels, pixel_limit), pixel_limit, frames)
    if frames * height * width <= pixel_limit:
        return height, width
    excess = math.sqrt(frames * original[0] * original[1] / pixel_limit)
    tokens = pixel_limit // (frames * side**2)
    rows, columns = (max(1, min(tokens, math.floor(length / excess / side))) for length in original)
    return rows * side, columns * side
