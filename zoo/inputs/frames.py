"""Which frames of a video the model sees, and when each was shown."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.errors import InputError
from zoo.inputs.image_files import ImageSource, holds_float_levels, read_image
from zoo.inputs.selection import MAX_FRAMES, FrameRate, Selection
from zoo.inputs.sources import FileSource, SizeCheck, is_file_source, no_size_check
from zoo.inputs.video_files import Pixels, VideoFile
from zoo.inputs.warn import warn

VideoSource: TypeAlias = (
    "FileSource | Sequence[ImageSource] | np.ndarray[Any, Any] | Tensor | Mapping[str, Any] | tuple[Any, Any]"
)

# The rates that transformers and qwen-vl-utils assume for frames with no timing. Fine-tuned models have seen them.
_TRANSFORMERS_FPS, _QWEN_FPS = 24, 2
_FILE_OPTIONS = ("nframes", "min_frames", "max_frames", "video_start", "video_end")
_TIME_ROUNDING = 1e-3  # Matroska keeps times in milliseconds.


@dataclass(frozen=True)
class Clip:
    """The chosen frames, not yet decoded."""

    indices: list[int]
    times: list[float]
    read: Callable[[Sequence[int]], Iterator[Pixels]]  # takes indices in rising order
    listed: bool = False  # whether each frame is an image of its own, which may differ in size from the others
    scaled_by_qwen: bool = False  # whether it is a tensor such as qwen-vl-utils returns, already at its final size
    padding_step: float = 0  # the seconds by which a frame that is repeated to fill its group is stamped later


@dataclass(frozen=True)
class _Timeline:
    """When each of the frames to choose from is shown. `rate` is None if they are unevenly spaced."""

    name: str
    times: NDArray[np.float64]
    rate: float | None

    def frames_at(self, times: Any) -> list[int]:
        return (np.searchsorted(self.times, np.asarray(times, float) + _TIME_ROUNDING, "right") - 1).tolist()

    def duration_of(self, span: range) -> float:
        """Returns the seconds for which these frames are shown, with the last as long as the average one."""
        if self.rate:
            return len(span) / self.rate
        return float(self.times[span[-1]] - self.times[span[0]]) * len(span) / max(len(span) - 1, 1)

    def between(self, start: float | None, end: float | None) -> range:
        """Returns the frames that begin from `start` to `end`, both included."""
        total = len(self.times)
        low = max(start or 0, 0)
        high = math.inf if end is None else end
        if self.rate:
            first = math.ceil(min(low * self.rate, total))
            last = math.floor(min(max(high * self.rate, -1), total - 1))
        else:
            first = int(np.searchsorted(self.times, low - _TIME_ROUNDING))
            last = self.frames_at([high])[0]
        if first > last:
            raise InputError(
                f"no frame lies between video_start and video_end ({low:g} s to {high:g} s): "
                f"{self.name} has frames from {self.times[0]:g} s to {self.times[-1]:g} s"
            )
        return range(first, last + 1)

    def absolute_indices(self, indices: Sequence[int]) -> list[int]:
        total = len(self.times)
        for index in indices:
            if not -total <= index < total:
                raise InputError(f"there is no frame {index}: {self.name} has {total:,}")
        return [index % total for index in indices]


def choose(source: Any, selection: Selection, default: FrameRate, check_size: SizeCheck = no_size_check) -> Clip:
    if is_file_source(source):
        selection.check_for_file()
        return _from_file(VideoFile(source, check_size), selection, default)
    if not (isinstance(source, (list, tuple)) or (isinstance(source, (Tensor, np.ndarray)) and source.ndim == 4)):
        raise InputError(
            "a video is a path, URL, bytes, list of frames, or array of [frames, H, W, C] or [frames, C, H, W], "
            f"not {list(source.shape) if hasattr(source, 'shape') else type(source).__name__}"
        )
    selection.check_for_frames()
    if selection.fps and selection.fps != (selection.raw_fps or selection.sample_fps or selection.fps):
        warn("sample_fps and raw_fps give the rate of these frames, so fps does nothing")
    if isinstance(source, (list, tuple)) and (unused := [name for name in _FILE_OPTIONS if getattr(selection, name)]):
        warn(f"as in qwen-vl-utils, every listed frame is used, whatever {unused[0]} says; use num_frames or indices")
        unset: dict[str, Any] = dict.fromkeys(_FILE_OPTIONS)
        selection = replace(selection, **unset)
    return _from_frames(source, selection, default, check_size)


def _from_file(file: VideoFile, selection: Selection, default: FrameRate) -> Clip:
    timeline = _Timeline(file.name, file.times, file.rate)
    if selection.raw_fps or selection.sample_fps not in (None, selection.fps or default.fps):
        warn("sample_fps and raw_fps time a list of frames, and do nothing to a video file; sample that with fps")
    if selection.indices:
        indices = timeline.absolute_indices(selection.indices)
    elif selection.times:
        duration = timeline.duration_of(range(len(file.times)))
        if max(selection.times) > duration + _TIME_ROUNDING:
            raise InputError(f"times reach {max(selection.times):g} s, and {file.name} lasts {duration:g} s")
        indices = timeline.frames_at(selection.times)
    else:
        span = timeline.between(selection.video_start, selection.video_end)
        asks_for_sampling = selection.fps or selection.min_frames or selection.max_frames
        sample = selection.do_sample_frames
        if sample is None:
            sample = default.do_sample_frames or asks_for_sampling
        count = _fixed_count(selection, len(span), file.name) or (
            _sampled_count(selection, selection.fps, default, timeline, span) if sample else len(span)
        )
        if count > MAX_FRAMES:
            raise InputError(f"{file.name} would give {count:,} frames, and the limit is {MAX_FRAMES:,}; lower fps")
        if file.rate or (count == len(span) and not sample):
            indices = _spread_evenly(count, span, selection)
        else:
            indices = timeline.frames_at(np.linspace(file.times[span[0]], file.times[span[-1]], count))
    return Clip(indices, file.times[indices].tolist(), file.frames)


def _from_frames(frames: Any, selection: Selection, default: FrameRate, check_size: SizeCheck) -> Clip:
    total = len(frames)
    indices, times = selection.indices, selection.times
    rate = selection.raw_fps or selection.sample_fps or selection.fps
    if not total:
        raise InputError("the video has no frames")
    if times and len(times) != total:
        raise InputError(
            f"times or frames_indices must have one entry for each of the {total} frames, not {len(times)}"
        )
    if indices and rate and len(indices) == total <= max(indices) and min(indices) >= 0:
        times = [index / rate for index in indices]  # The indices number these frames in their source video.
        indices = None
    if not (times or rate):
        rate = _QWEN_FPS if selection.qwen_rules else _TRANSFORMERS_FPS
        if total > 1:
            warn(f"a video's frames have no timing, so the model is told {rate} a second; give fps or times")
    timeline = _Timeline("the video", np.array(times) if times else np.arange(total) / rate, None if times else rate)

    if indices:
        chosen = timeline.absolute_indices(indices)
    else:
        span = timeline.between(selection.video_start, selection.video_end)
        count = _fixed_count(selection, len(span) + len(span) % 2, "the video")
        if not count and selection.do_sample_frames:
            count = _sampled_count(selection, None, default, timeline, span)
        chosen = _spread_evenly(count or min(len(span), selection.max_frames or len(span)), span, selection)

    # One dark frame can hold only zeros and ones, so all the frames together decide what 1.0 means.
    float_levels = any(holds_float_levels(frame) for frame in frames)

    def read(frame_indices: Sequence[int]) -> Iterator[Pixels]:
        return (np.asarray(read_image(frames[index], check_size, float_levels=float_levels)) for index in frame_indices)

    # qwen-vl-utils fills a list's last group before it numbers the frames.
    padding_step = 1 / rate if selection.qwen_rules and not times and chosen == list(range(total)) else 0
    scaled_by_qwen = float_levels and isinstance(frames, Tensor)
    listed = isinstance(frames, (list, tuple))
    return Clip(chosen, timeline.times[chosen].tolist(), read, listed, scaled_by_qwen, padding_step)


def _fixed_count(selection: Selection, available: int, name: str) -> int | None:
    """Returns the number of frames that the part asks for, if any. qwen-vl-utils rounds `nframes` to an even one."""
    count = selection.num_frames
    if selection.nframes:
        count = round(selection.nframes / 2) * 2
        if not 2 <= count <= available:
            raise InputError(
                f"nframes={selection.nframes} rounds to {count}, which must be from 2 to the {available:,} frames "
                f"that {name} offers; num_frames takes any number"
            )
    if count and not (selection.min_frames or count) <= count <= (selection.max_frames or count):
        warn("min_frames and max_frames limit sampling by rate, and do nothing beside nframes or num_frames")
    return count


def _sampled_count(
    selection: Selection, fps: float | None, default: FrameRate, timeline: _Timeline, span: range
) -> int:
    """Returns how many frames sampling by rate takes from `span`, within min_frames and max_frames."""
    min_frames = default.min_frames if selection.min_frames is None else selection.min_frames
    max_frames = selection.max_frames or default.max_frames
    if default.num_frames and not (fps or selection.min_frames or selection.max_frames):
        return default.num_frames
    if not (fps := fps or default.fps):
        return min(max(len(span), min_frames), max_frames)
    if selection.qwen_rules:
        min_frames += min_frames % 2
    count = int(min(max(timeline.duration_of(span) * fps, min_frames, 1), max_frames, len(span)))
    return max(count - count % 2, 1) if selection.qwen_rules else count


def _spread_evenly(count: int, span: range, selection: Selection) -> list[int]:
    """Returns `count` evenly spaced indices. qwen-vl-utils uses fp32 and transformers fp64, which round differently."""
    if selection.qwen_rules:
        return torch.linspace(span[0], span[-1], count, dtype=torch.float32, device="cpu").round().long().tolist()
    return np.linspace(span[0], span[-1], count).round().astype(int).tolist()
