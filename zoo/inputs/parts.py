"""The content of one message: its texts, and its images and videos with their options.

OpenAI, vLLM, transformers and qwen-vl-utils each write a part in their own way. Every key, at any depth, is applied,
known to change nothing, warned of, or refused.
"""

import difflib
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zoo.errors import InputError, suggestion
from zoo.inputs.selection import FRAME_OPTIONS, QWEN_FRAME_OPTIONS, Selection
from zoo.inputs.sizing import QWEN_SIZE_OPTIONS, SIZE_OPTIONS, Sizing
from zoo.inputs.sources import as_data_url, split_frames_url, wrap_bare_base64
from zoo.inputs.video_metadata import split_metadata, with_metadata
from zoo.inputs.warn import warn

_TEXT_TYPES = ("text", "input_text", "output_text")
_NOUN_OF_TYPE = {name: noun for noun in ("image", "video") for name in (noun, f"{noun}_url", f"input_{noun}")}
_NOUN_OF_TYPE["image_pil"] = "image"
SOURCE_KEYS = {
    "image": ("image", "image_url", "image_pil", "url", "path", "base64", "bytes"),
    "video": ("video", "video_url", "url", "path", "base64", "bytes"),
}
_OPTIONS = {
    "image": tuple(name for name in SIZE_OPTIONS if name != "total_pixels"),
    "video": (*SIZE_OPTIONS, *FRAME_OPTIONS, "video_metadata"),
}
# Clients and data sets attach these for caching and bookkeeping. No model ever sees them.
_BOOKKEEPING_KEYS = frozenset({
    "annotations", "cache_control", "citations", "extras", "filename", "format", "id", "index", "logprobs",
    "media_type", "metadata", "mime_type", "name", "parsed", "prompt_cache_breakpoint", "providerOptions", "uuid",
})  # fmt: skip
# Applications keep their own notes in a text part and beside a URL. A key with one of these words is no such note.
_OPTION_WORDS = re.compile(
    r"pixel|resiz|(?<![a-z_])size|crop|scale|resol|frame|fps|token|detail|image|video|audio|loss|weight|mask|(?<!s)train",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class MediaPart:
    noun: str  # "image" or "video"
    source: Any
    sizing: Sizing
    selection: Selection


def read_parts(content: Any, where: str) -> list[str | MediaPart]:
    """Returns the texts and media of a message's content, with neighbouring texts joined."""
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, Sequence):
        raise InputError(f"the content of {where} must be text or a list of parts, not {type(content).__name__}")
    parts: list[str | MediaPart] = []
    for part in (_read_part(item, where) for item in content):
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return parts


def read_options(noun: str, options: Mapping[str, Any]) -> tuple[Sizing, Selection]:
    """Checks an image's or video's options. An option that only qwen-vl-utils has turns on its rules for the rest."""
    options = {name: value for name, value in options.items() if value is not None}
    qwen_rules = not options.keys().isdisjoint((*QWEN_SIZE_OPTIONS, *QWEN_FRAME_OPTIONS))
    sizing = Sizing(**{name: options[name] for name in SIZE_OPTIONS if name in options}, qwen_rules=qwen_rules)
    frame_options = {name: options[name] for name in FRAME_OPTIONS if name in options}
    return sizing, Selection(**frame_options, qwen_rules=qwen_rules and noun == "video")


def _read_part(item: Any, where: str) -> str | MediaPart:
    if isinstance(item, str):
        return item
    if not isinstance(item, Mapping):
        raise InputError(f'a part of {where} is a {type(item).__name__}; write {{"type": "image", "image": ...}}')
    if item.get("type") == "refusal":  # what an assistant of OpenAI's said in place of an answer
        item = {"type": "text", "text": item.get("refusal")}
    fields = _meaningful_fields(item)
    kind = fields.pop("type", None) or next((key for key in _NOUN_OF_TYPE if key in fields), None)
    if kind in _TEXT_TYPES or (kind is None and "text" in item):
        if not isinstance(item.get("text"), str):
            raise InputError(f'a text part of {where} needs a string as its "text"')
        _check_keys(fields, ("text",), f"a text part of {where}", may_hold_notes=True)
        return item["text"]
    if not isinstance(kind, str) or kind not in _NOUN_OF_TYPE:
        raise InputError(
            f'{where} has a part of type {kind!r}; zoo reads "text", "image", "video" and their "_url" forms'
        )
    noun = _NOUN_OF_TYPE[kind]
    source, options = _source_and_options(noun, item, f"the {noun} part of {where}")
    if noun == "video":
        source, metadata = split_metadata(source)
        source = split_frames_url(source)
        for timing in (metadata, options.pop("video_metadata", None)):
            if timing is not None:
                options = with_metadata(options, timing, source)
    return MediaPart(noun, source, *read_options(noun, options))


def _source_and_options(
    noun: str, part: Mapping[str, Any], where: str, nested: bool = False
) -> tuple[Any, dict[str, Any]]:
    """Returns a part's source and options. Options stand beside the source, or in its mapping as in `image_url`."""
    fields = _meaningful_fields(part)
    source_keys = SOURCE_KEYS[noun]
    if noun == "image" and fields.pop("total_pixels", None):
        warn("total_pixels limits a video, and does nothing to an image; limit that with max_pixels")
    _check_keys(fields, ("type", *source_keys, *_OPTIONS[noun]), where, may_hold_notes=nested)
    # An empty list is kept where it is a mistake worth naming: no frames, or no indices.
    options = {name: part[name] for name in _OPTIONS[noun] if name in fields or isinstance(part.get(name), list)}
    keys = [key for key in source_keys if key in fields] or [key for key in source_keys if part.get(key) == []]
    if keys == ["path", "bytes"]:  # The datasets library keeps a file's name beside its contents.
        keys = ["bytes"]
    if nested and keys == ["url", "path"]:
        keys = ["url"]
    if len(keys) != 1:
        raise InputError(f"{where} needs exactly one of {', '.join(source_keys)}")
    source = part[keys[0]]
    if isinstance(source, Mapping):
        source, inner = _source_and_options(noun, source, where, nested=True)
        for name in options.keys() & inner.keys():
            if repr(options[name]) != repr(inner[name]):
                raise InputError(f"{where} gives {name} twice, as {options[name]!r:.40} and {inner[name]!r:.40}")
        return source, options | inner
    if isinstance(source, list):
        return list(map(wrap_bare_base64, source)), options
    return as_data_url(source) if keys == ["base64"] and isinstance(source, str) else wrap_bare_base64(source), options


def _meaningful_fields(part: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in part.items() if key not in _BOOKKEEPING_KEYS and not _is_filler(value)}


def _is_filler(value: Any) -> bool:
    """Whether `value` is None, NaN or empty, which data sets put under the keys that only other parts use."""
    if isinstance(value, Mapping):
        return all(map(_is_filler, value.values()))
    if isinstance(value, (str, list)):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def _check_keys(fields: Mapping[str, Any], known: Collection[str], where: str, *, may_hold_notes: bool) -> None:
    for key in fields:
        if key in known:
            continue
        like_an_option = difflib.get_close_matches(str(key), known, cutoff=0.8) or _OPTION_WORDS.search(str(key))
        if like_an_option or not may_hold_notes:
            raise InputError(f"{where} has the unknown option {key!r}{suggestion(key, known)}")
        warn(f"zoo does not read {key!r:.60} in a part of a message, so the model does not see it")
