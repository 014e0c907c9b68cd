"""The content of one message: its texts, and its images and videos with their options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zoo.errors import InputError, suggestion
from zoo.inputs.frames import SELECTORS, Selection

_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = {name: noun for noun in ("image", "video") for name in (noun, f"{noun}_url", f"input_{noun}")}
_OPTIONS = {"image": ("max_pixels", "detail"), "video": ("max_pixels", "total_pixels", *SELECTORS)}


@dataclass(frozen=True)
class MediaPart:
    noun: str  # "image" or "video"
    source: Any
    max_pixels: object
    total_pixels: object
    selection: Selection


def read_parts(content: Any, where: str) -> list[str | MediaPart]:
    """Neighbouring texts are joined."""
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, Sequence):
        raise InputError(f"the content of {where} must be text or a list of parts, not {type(content).__name__}")
    parts: list[str | MediaPart] = []
    for part in (_part(item, where) for item in content):
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return parts


def _part(item: Any, where: str) -> str | MediaPart:
    if isinstance(item, str):
        return item
    if not isinstance(item, Mapping):
        raise InputError(f'a part of {where} is a {type(item).__name__}; write {{"type": "image", "image": ...}}')
    fields = {key: value for key, value in item.items() if value is not None}  # Data sets fill absent keys with None.
    kind = fields.get("type") or next((key for key in ("text", *_MEDIA_PARTS) if key in fields), None)
    if kind in _TEXT_PARTS:
        if not isinstance(fields.get("text"), str):
            raise InputError(f'a text part of {where} needs a string as its "text"')
        return fields["text"]
    if not isinstance(kind, str) or kind not in _MEDIA_PARTS:
        raise InputError(
            f'{where} has a part of type {kind!r}; zoo reads "text", "image", "video" and their "_url" forms'
        )
    noun = _MEDIA_PARTS[kind]
    homes = (noun, f"{noun}_url", "url", "path")
    known = ("type", *homes, *_OPTIONS[noun])
    for key in fields.keys() - set(known):
        raise InputError(f"the {noun} part of {where} has the unknown option {key!r}{suggestion(key, known)}")
    sources = [fields[key] for key in homes if key in fields]
    if len(sources) != 1:
        raise InputError(f"the {noun} part of {where} needs exactly one of {', '.join(homes)}")
    source = sources[0].get("url") if isinstance(sources[0], Mapping) else sources[0]
    return MediaPart(
        noun, source, fields.get("max_pixels"), fields.get("total_pixels"), Selection(*map(fields.get, SELECTORS))
    )
