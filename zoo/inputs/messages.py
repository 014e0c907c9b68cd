"""Chat messages as APIs and people write them, brought into the one form that the templates expect."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zoo.errors import InputError, suggestion
from zoo.inputs.frames import SELECTORS, Selection

Message = Mapping[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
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


def normalise(messages: Sequence[Message]) -> tuple[list[dict[str, Any]], list[MediaPart]]:
    """New messages for the template, and their images and videos in order. Content without any is a string."""
    plain, media = [], []
    for index, message in enumerate(messages):
        where = f"message {index}"
        if not isinstance(message, Mapping):
            raise InputError(f'{where} must be a mapping with "role" and "content", not {type(message).__name__}')
        role = message.get("role")
        if not isinstance(role, str) or role not in _ROLES:
            raise InputError(f"{where} has the role {role!r}{suggestion(role, _ROLES)}; use one of {', '.join(_ROLES)}")
        if "content" not in message and not message.get("tool_calls"):
            raise InputError(f'{where} has no "content"')
        parts = _parts(message.get("content"), where)
        found = [part for part in parts if isinstance(part, MediaPart)]
        if found and role not in ("user", "tool"):
            raise InputError(f"{where} has an image or video, and only user and tool messages can")
        media += found
        content: Any = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.noun} for part in parts
        ]
        new = {**message, "role": _ROLES[role], "content": content if found else "".join(map(str, parts))}
        if "reasoning_content" not in new and isinstance(new.get("reasoning"), str):
            new["reasoning_content"] = new["reasoning"]
        if calls := new.pop("tool_calls", None):
            new["tool_calls"] = [
                _tool_call(call, where) for call in (calls if isinstance(calls, Sequence) else [calls])
            ]
        plain.append(new)
    if not media and not any(message["content"].strip() or "tool_calls" in message for message in plain):
        raise InputError("the prompt is empty; give some text or an image")
    return plain, media


def _parts(content: Any, where: str) -> list[str | MediaPart]:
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


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    """Arguments become a mapping: APIs send them as JSON text, which some templates print and others iterate."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call of {where} has no function name")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except json.JSONDecodeError as error:
        raise InputError(f"the arguments of {function['name']} in {where} are not JSON: {error}") from error
    return {**call, "type": "function", "function": {**function, "arguments": arguments}}
