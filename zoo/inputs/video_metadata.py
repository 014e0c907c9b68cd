"""The timing that qwen-vl-utils, vLLM and transformers hand over together with a video's decoded frames."""

import numbers
from collections.abc import Mapping
from typing import Any

from zoo.errors import InputError, suggestion
from zoo.inputs.selection import Selection, is_number

_APPLIED = ("fps", "frames_indices", "duration", "total_num_frames", "do_sample_frames")
_DESCRIPTIVE = ("width", "height", "video_backend")
_TIMING_OPTIONS = ("fps", "times", "sample_fps", "raw_fps")


def is_pair(video: Any) -> bool:
    """Whether this is `(frames, metadata)` or `(frames, rate)`. No frame is a mapping or a number."""
    return (
        isinstance(video, (tuple, list))
        and len(video) == 2
        and _holds_frames(video[0])
        and (is_number(video[1]) or _is_metadata(video[1]))
    )


def _is_metadata(value: Any) -> bool:
    """Whether `value` is a video's metadata and not a content part, which may have `fps` too but also has a source."""
    return (
        isinstance(value, Mapping)
        and not value.keys().isdisjoint(_APPLIED)
        and value.keys().isdisjoint(("type", "video", "video_url", "url", "path", "base64", "bytes"))
    )


def _holds_frames(video: Any) -> bool:
    return isinstance(video, (tuple, list)) or getattr(video, "ndim", 0) == 4


def split_metadata(video: Any) -> tuple[Any, Mapping[str, Any] | None]:
    """Returns the frames, and their metadata if any came with them."""
    if not is_pair(video):
        return video, None
    frames, timing = video
    if is_pair(frames):  # qwen-vl-utils can return ((frames, metadata), rate), where the metadata says more.
        return split_metadata(frames)
    return frames, {"fps": timing} if isinstance(timing, numbers.Real) else timing


def with_metadata(options: Mapping[str, Any], metadata: Any, frames: Any) -> dict[str, Any]:
    """Returns a part's options, with the timing in `metadata` added as further options."""
    if not isinstance(metadata, Mapping):
        raise InputError(f"video_metadata must be a mapping, not {type(metadata).__name__}")
    if not _holds_frames(frames):
        raise InputError("video_metadata goes with decoded frames; a video file has its own timing")
    metadata = dict(metadata)  # transformers' VideoMetadata raises AttributeError for a key that it lacks.
    for key in metadata:
        if key not in (*_APPLIED, *_DESCRIPTIVE):
            raise InputError(f"a video's metadata has the unknown key {key!r}{suggestion(key, _APPLIED)}")
    added = _timing(metadata, frames)
    if added and (conflicting := [name for name in _TIMING_OPTIONS if name in options]):
        raise InputError(
            f"{conflicting[0]} cannot be used with a video's metadata, which already gives the frames' times"
        )
    if metadata.get("do_sample_frames") is not None:
        added["do_sample_frames"] = metadata["do_sample_frames"]
    return added | dict(options)


def _timing(metadata: Mapping[str, Any], frames: Any) -> dict[str, Any]:
    rate, count, seconds = (metadata.get(key) for key in ("fps", "total_num_frames", "duration"))
    if rate is None and is_number(count) and is_number(seconds) and seconds:
        rate = count / seconds
    checked = Selection(fps=rate, indices=metadata.get("frames_indices"))
    if rate is None:
        if checked.indices:
            raise InputError("a video's metadata needs fps, to turn its frames_indices into times")
        return {}
    if not checked.indices or checked.indices == list(range(len(frames))):
        return {"fps": rate}
    return {"times": [index / rate for index in checked.indices]}
