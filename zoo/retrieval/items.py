"""A thing to embed or to rank: a text, a picture, or a mapping of texts, images and videos."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from PIL import Image
from torch import Tensor

from zoo.errors import InputError, suggestion
from zoo.inputs import records
from zoo.inputs.parts import MediaPart, read_parts
from zoo.inputs.pictures import PictureReader
from zoo.inputs.selection import SELECTORS
from zoo.inputs.sources import VIDEO_FILE, is_file_source

Input: TypeAlias = str | Image.Image | Mapping[str, Any]
Part: TypeAlias = str | MediaPart

_KEYS = ("text", "image", "video", "instruction", "fps", "max_frames")
# The limits of Qwen3-VL-Embedding and Qwen3-VL-Reranker, which hold whatever their preprocessor's config says.
_IMAGE_TOKENS = 4, 1800
_FRAME_LIST_TOKENS, _VIDEO_FILE_TOKENS = 7680, 115_200
_FPS, _MAX_FRAMES = 1, 64


@dataclass(frozen=True)
class Item:
    parts: Sequence[Part]  # in the order in which they were given
    instruction: str | None = None

    @classmethod
    def read(cls, value: Any) -> "Item":
        if isinstance(value, (str, Image.Image)):
            value = {"text" if isinstance(value, str) else "image": value}
        if not isinstance(value, Mapping):
            raise InputError(
                f'expected a text, a PIL image, or a mapping with "text", "image" or "video", not {value!r:.60}'
            )
        fields = records.without_nulls(value)
        for key in fields:
            if key not in _KEYS:
                raise InputError(f"there is no key {key!r}{suggestion(key, _KEYS)}; use {', '.join(_KEYS)}")
        frame_options = {key: fields[key] for key in ("fps", "max_frames") if key in fields}
        if frame_options and "video" not in fields:
            raise InputError(f"{next(iter(frame_options))} goes with a video")
        content = []
        for key, given in fields.items():
            for source in _sources(key, records.to_plain(given)) if key in ("text", "image", "video") else ():
                part = source if key != "text" and isinstance(source, Mapping) else {key: source}
                content.append({"type": key, **(frame_options if key == "video" else {}), **part})
        return cls(read_parts(content, "this input"), read_instruction(fields.get("instruction")))

    @property
    def media(self) -> list[MediaPart]:
        return [part for part in self.parts if isinstance(part, MediaPart)]

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    def require_text(self, reason: str = "this model's prompts hold only text") -> str:
        if self.media:
            raise InputError(f"{reason}; for images and video, use Qwen3-VL-Embedding or Qwen3-VL-Reranker")
        return self.text

    def as_qwen_reads_it(self, pictures: PictureReader) -> list[Part]:
        """Returns the videos, the images and the text, in that order and within the limits of Qwen's VL models."""
        media = sorted(self.media, key=lambda part: part.noun == "image")
        parts: list[Part] = [_within_limits(part, pictures) for part in media]
        return [*parts, self.text] if self.text else parts or ["NULL"]


def read_instruction(instruction: Any) -> str | None:
    if not isinstance(instruction, str | None):
        raise InputError(f"instruction must be a string, not {instruction!r:.60}")
    return instruction


def as_inputs(inputs: Any) -> Iterable[Any]:
    """Returns the inputs of a call, which takes either one or an iterable of them."""
    is_single = isinstance(inputs, (str, bytes, Mapping, Image.Image)) or not isinstance(inputs, Iterable)
    return [inputs] if is_single else inputs


@contextlib.contextmanager
def naming(subject: str) -> Iterator[None]:
    """Says in an error which input is at fault."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{subject}: {error}") from error


def _sources(key: str, given: Any) -> Sequence[Any]:
    if not isinstance(given, (list, tuple)):
        return [given]
    return [given] if key == "video" and given and not _is_whole_video(given[0]) else given


def _is_whole_video(value: Any) -> bool:
    """Whether the first item of a list is a video, and not a frame."""
    if isinstance(value, (Tensor, np.ndarray)):
        return value.ndim == 4
    return isinstance(value, (list, tuple, Mapping)) or bool(VIDEO_FILE.search(str(value)))


def _within_limits(part: MediaPart, pictures: PictureReader) -> MediaPart:
    """Fills in the size and the frames, where the part's own options say nothing of them."""
    patcher = pictures.require_patcher(part.noun)
    token = patcher.token_side**2
    sizing, selection = part.sizing, part.selection
    if not sizing.asks_for_a_size and sizing.do_resize is None:
        sizing = dataclasses.replace(sizing, qwen_scaling=True)
        if part.noun == "image":
            most = int(min(_IMAGE_TOKENS[1] * token, patcher.sizer.default_max_pixels or math.inf))
            sizing = dataclasses.replace(sizing, min_pixels=min(_IMAGE_TOKENS[0] * token, most), max_pixels=most)
        else:
            tokens = _VIDEO_FILE_TOKENS if is_file_source(part.source) else _FRAME_LIST_TOKENS
            sizing = dataclasses.replace(sizing, total_pixels=tokens * token, qwen_rules=True)
    source = part.source
    chosen = {name for name in (*SELECTORS, "nframes", "do_sample_frames") if getattr(selection, name) is not None}
    if part.noun == "video" and chosen <= {"fps"}:
        most_frames = selection.max_frames or _MAX_FRAMES
        if is_file_source(source):
            selection = dataclasses.replace(
                selection, fps=selection.fps or _FPS, max_frames=most_frames, qwen_rules=True
            )
        elif isinstance(source, (list, tuple)):
            kept = np.linspace(0, len(source) - 1, min(len(source), most_frames), dtype=int)
            source = [source[index] for index in kept]
            selection = dataclasses.replace(selection, max_frames=None, qwen_rules=True)
    return MediaPart(part.noun, source, sizing, selection)
