"""The options that choose a video's frames or say when they were shown, and the checkpoint's defaults for them."""

import contextlib
import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor

from zoo.errors import InputError

SELECTORS = ("fps", "num_frames", "indices", "times")
QWEN_FRAME_OPTIONS = ("nframes", "min_frames", "max_frames", "video_start", "video_end", "sample_fps", "raw_fps")
FRAME_OPTIONS = (*SELECTORS, *QWEN_FRAME_OPTIONS, "do_sample_frames")
MAX_FRAMES = 20_000


@dataclass(frozen=True)
class FrameRate:
    """The checkpoint's defaults for sampling a video file."""

    fps: float | None = 2  # None takes as many frames as the limits allow.
    min_frames: int = 4
    max_frames: int = 768
    num_frames: int | None = None  # A fixed number of frames, which overrides the rate.
    do_sample_frames: bool = True  # False takes every frame.


@dataclass(frozen=True)
class Selection:
    """A part's frame options. A file takes one of the first five; `fps` or `times` time already decoded frames."""

    fps: Any = None
    num_frames: Any = None
    indices: Any = None
    times: Any = None
    nframes: Any = None
    min_frames: Any = None
    max_frames: Any = None
    video_start: Any = None
    video_end: Any = None
    sample_fps: Any = None
    raw_fps: Any = None
    do_sample_frames: Any = None
    _: KW_ONLY
    qwen_rules: bool = False  # whether frames are counted and spread as qwen-vl-utils does

    def __post_init__(self) -> None:
        if isinstance(self.fps, list) and len(self.fps) == 1:  # qwen-vl-utils returns a list with each video's rate.
            object.__setattr__(self, "fps", self.fps[0])
        for name in ("sample_fps", "raw_fps"):
            if isinstance(getattr(self, name), str):  # Qwen's own example writes the rate as "1".
                with contextlib.suppress(ValueError):
                    object.__setattr__(self, name, float(getattr(self, name)))
        for name in ("fps", "sample_fps", "raw_fps"):
            self._check(name, "a positive number", lambda rate: is_number(rate) and rate > 0, float)
        for name in ("num_frames", "nframes"):
            expected = f"an integer from 1 to {MAX_FRAMES:,}"
            self._check(name, expected, lambda count: is_whole(count) and 0 < count <= MAX_FRAMES, int)
        self._check("min_frames", "an integer from 0", lambda count: is_whole(count) and count >= 0, int)
        self._check("max_frames", "a positive integer", lambda count: is_whole(count) and count > 0, int)
        for name in ("video_start", "video_end"):
            self._check(name, "a number of seconds", is_number, float)
        self._check("do_sample_frames", "true or false", lambda flag: isinstance(flag, bool), bool)
        self._check_list("indices", "integers", is_whole, int)
        self._check_list("times", "seconds from 0", lambda time: is_number(time) and time >= 0, float)
        if self.times and self.times != sorted(self.times):
            raise InputError(f"times must be in rising order, not {self.times!r:.80}")
        self._at_most_one("fps", "times")
        self._at_most_one("num_frames", "nframes", "indices")
        for name in ("min_frames", "max_frames", "video_start", "video_end"):
            self._at_most_one("indices", name)

    def _check(self, name: str, expected: str, is_valid: Callable[[Any], bool], convert: type) -> None:
        if (value := getattr(self, name)) is None:
            return
        if not is_valid(value):
            raise InputError(f"{name} must be {expected}, not {value!r:.80}")
        object.__setattr__(self, name, convert(value))

    def _check_list(self, name: str, expected: str, is_valid: Callable[[Any], bool], convert: type) -> None:
        if (value := getattr(self, name)) is None:
            return
        items = value.tolist() if isinstance(value, (Tensor, np.ndarray)) else value
        if not (isinstance(items, (list, tuple, range)) and 0 < len(items) <= MAX_FRAMES and all(map(is_valid, items))):
            raise InputError(f"{name} must be a list of 1 to {MAX_FRAMES:,} {expected}, not {value!r:.80}")
        object.__setattr__(self, name, list(map(convert, items)))

    def _at_most_one(self, *names: str) -> None:
        if len(present := [name for name in names if getattr(self, name) is not None]) > 1:
            raise InputError(f"{' and '.join(present)} cannot be used together; give one of them")

    def check_for_file(self) -> None:
        self._at_most_one(*SELECTORS, "nframes")
        for name in ("min_frames", "max_frames", "video_start", "video_end"):
            self._at_most_one("times", name)
        for name in ("fps", "min_frames", "max_frames"):
            if self.do_sample_frames is False and getattr(self, name):
                raise InputError(f"do_sample_frames=False takes every frame of a file, so {name} cannot apply")

    def check_for_frames(self) -> None:
        self._at_most_one("times", "sample_fps")
        self._at_most_one("times", "raw_fps")


def is_number(value: object) -> TypeGuard[float]:
    """Whether `value` is a finite real number that fits in a float."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(value) < 1e300  # type: ignore[operator]


def is_whole(value: object) -> bool:
    return is_number(value) and value == int(value)
