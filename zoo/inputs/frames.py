"""Which frames of a video the model sees, and when each was shown."""

import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from zoo.errors import InputError
from zoo.inputs.image_files import ImageSource, read_image
from zoo.inputs.sources import Expect, FileSource, is_file_source, unheeded
from zoo.inputs.video_files import Pixels, VideoFile

VideoSource: TypeAlias = "FileSource | Sequence[ImageSource] | np.ndarray[Any, Any] | Tensor | Mapping[str, Any]"

SELECTORS = ("fps", "num_frames", "indices", "times")
MAX_FRAMES = 20_000
_UNTIMED_FPS = 24  # As in transformers, which models fine-tuned on such frames have seen.


@dataclass(frozen=True)
class FrameRate:
    """How a file is sampled when nothing else is asked for."""

    fps: float = 2
    least: int = 4
    most: int = 768


@dataclass(frozen=True)
class Selection:
    """A file takes one of these. Of given frames, `fps` or `times` say when they were shown, and the others choose."""

    fps: Any = None
    num_frames: Any = None
    indices: Any = None
    times: Any = None

    def __post_init__(self) -> None:
        if self.fps is not None and not (_is(self.fps, numbers.Real) and 0 < self.fps < math.inf):
            raise InputError(f"fps must be a positive number, not {self.fps!r}")
        if self.num_frames is not None and not (
            _is(self.num_frames, numbers.Integral) and 0 < self.num_frames <= MAX_FRAMES
        ):
            raise InputError(f"num_frames must be an integer from 1 to {MAX_FRAMES:,}, not {self.num_frames!r}")
        self._check_list("indices", "integers", lambda index: _is(index, numbers.Integral))
        self._check_list("times", "seconds from 0", lambda time: _is(time, numbers.Real) and 0 <= time < math.inf)
        if self.times and self.times != sorted(self.times):
            raise InputError(f"times must be in rising order, not {self.times!r:.80}")
        self._at_most_one("fps", "times")
        self._at_most_one("num_frames", "indices")

    def _check_list(self, name: str, wanted: str, allowed: Callable[[Any], bool]) -> None:
        if (given := getattr(self, name)) is None:
            return
        values = given.tolist() if isinstance(given, (Tensor, np.ndarray)) else given
        if not (
            isinstance(values, (list, tuple, range)) and 0 < len(values) <= MAX_FRAMES and all(map(allowed, values))
        ):
            raise InputError(f"{name} must be a list of 1 to {MAX_FRAMES:,} {wanted}, not {given!r:.80}")
        object.__setattr__(self, name, list(values))

    def _at_most_one(self, *names: str) -> None:
        if len(given := [name for name in names if getattr(self, name) is not None]) > 1:
            raise InputError(f"{' and '.join(given)} cannot be used together; give one of them")

    def check_for_file(self) -> None:
        self._at_most_one(*SELECTORS)


@dataclass(frozen=True)
class Clip:
    """The chosen frames, not yet decoded."""

    indices: list[int]
    times: list[float]
    read: Callable[[Sequence[int]], Iterator[Pixels]]  # takes indices in rising order


def choose(source: Any, selection: Selection, default: FrameRate, expect: Expect = unheeded) -> Clip:
    if is_file_source(source):
        selection.check_for_file()
        return _from_file(VideoFile(source, expect), selection, default)
    if not (isinstance(source, (list, tuple)) or (isinstance(source, (Tensor, np.ndarray)) and source.ndim == 4)):
        raise InputError(
            "a video is a path, URL, bytes, list of frames, or array of [frames, H, W, C] or [frames, C, H, W], "
            f"not {list(source.shape) if hasattr(source, 'shape') else type(source).__name__}"
        )
    return _from_frames(source, selection, expect)


def _from_file(file: VideoFile, selection: Selection, default: FrameRate) -> Clip:
    total = len(file.times)

    def shown_at(times: Any) -> list[int]:
        return (np.searchsorted(file.times, np.asarray(times, float) + 1e-3, "right") - 1).tolist()

    if selection.indices:
        indices = _from_the_front(selection.indices, total, file.name)
    elif selection.times:
        if max(selection.times) > file.duration + 1e-3:
            raise InputError(f"times reach {max(selection.times):g} s, and {file.name} lasts {file.duration:g} s")
        indices = shown_at(selection.times)
    else:
        at_rate = int(min(file.duration * (selection.fps or default.fps), default.most))
        count = selection.num_frames or min(max(at_rate, default.least), total)
        indices = _evenly(count, total) if file.rate else shown_at(np.linspace(0, file.times[-1], count))
    return Clip(indices, file.times[indices].tolist(), file.frames)


def _from_frames(frames: Any, selection: Selection, expect: Expect) -> Clip:
    total, indices, times = len(frames), selection.indices, selection.times
    if not total:
        raise InputError("the video has no frames")
    if times and len(times) != total:
        raise InputError(f"times must have one entry for each of the {total} frames, not {len(times)}")
    if indices and selection.fps and len(indices) == total <= max(indices) and min(indices) >= 0:
        times = [index / selection.fps for index in indices]  # Their numbers in the video they are from.
        indices = None
    if not (times or selection.fps or total == 1):
        message = f"a video's frames have no timing, so the model is told {_UNTIMED_FPS} a second; give fps or times"
        warnings.warn(message, stacklevel=1)
    chosen = _from_the_front(indices, total, "the video") if indices else _evenly(selection.num_frames or total, total)

    def read(wanted: Sequence[int]) -> Iterator[Pixels]:
        first = read_image(frames[wanted[0]], expect)
        for index in wanted:
            image = first if index == wanted[0] else read_image(frames[index], expect)
            if image.size != first.size:
                raise InputError(
                    f"frame {index} is {image.width} x {image.height}, and the first {first.width} x {first.height}"
                )
            yield np.asarray(image)

    return Clip(chosen, [float(times[i] if times else i / (selection.fps or _UNTIMED_FPS)) for i in chosen], read)


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _evenly(count: int, total: int) -> list[int]:
    return np.linspace(0, total - 1, count).round().astype(int).tolist()


def _from_the_front(indices: Sequence[int], total: int, name: str) -> list[int]:
    for index in indices:
        if not -total <= index < total:
            raise InputError(f"there is no frame {index}: {name} has {total:,}")
    return [int(index) % total for index in indices]
