"""Chat messages as APIs and people write them, brought into the one form that the templates expect."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zoo.errors import InputError, suggestion
from zoo.inputs.image_files import ImageSource

Message = Mapping[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_PARTS, _IMAGE_PARTS = ("text", "input_text", "output_text"), ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path")


@dataclass(frozen=True)
class ImagePart:
    source: ImageSource
    max_pixels: object = None


def normalise(messages: Sequence[Message]) -> tuple[list[dict[str, Any]], list[ImagePart]]:
    """New messages for the template, and their images in order. Content stays a list only if it holds an image."""
    plain, images = [], []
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
        found = [part for part in parts if isinstance(part, ImagePart)]
        if found and role not in ("user", "tool"):
            raise InputError(f"{where} has an image, and only user and tool messages can")
        images += found
        content: Any = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts
        ]
        new = {**message, "role": _ROLES[role], "content": content if found else "".join(map(str, parts))}
        if "reasoning_content" not in new and isinstance(new.get("reasoning"), str):
            new["reasoning_content"] = new["reasoning"]
        if calls := new.pop("tool_calls", None):
            new["tool_calls"] = [
                _tool_call(call, where) for call in (calls if isinstance(calls, Sequence) else [calls])
            ]
        plain.append(new)
    if not images and not any(message["content"].strip() or "tool_calls" in message for message in plain):
        raise InputError("the prompt is empty; give some text or an image")
    return plain, images


def _parts(content: Any, where: str) -> list[str | ImagePart]:
    """Neighbouring texts are joined."""
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, Sequence):
        raise InputError(f"the content of {where} must be text or a list of parts, not {type(content).__name__}")
    parts: list[str | ImagePart] = []
    for part in (_part(item, where) for item in content):
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return parts


def _part(item: Any, where: str) -> str | ImagePart:
    if isinstance(item, str):
        return item
    if not isinstance(item, Mapping):
        raise InputError(f'a part of {where} is a {type(item).__name__}; write {{"type": "image", "image": ...}}')
    fields = {key: value for key, value in item.items() if value is not None}  # Data sets fill absent keys with None.
    kind = fields.get("type") or next((key for key in ("text", *_IMAGE_PARTS) if key in fields), None)
    if kind in _TEXT_PARTS:
        if not isinstance(fields.get("text"), str):
            raise InputError(f'a text part of {where} needs a string as its "text"')
        return fields["text"]
    if kind not in _IMAGE_PARTS:
        raise InputError(f'{where} has a part of type {kind!r}; zoo reads "text", "image" and "image_url"')
    known = ("type", "max_pixels", "detail", *_IMAGE_KEYS)
    for key in fields.keys() - set(known):
        raise InputError(f"an image part of {where} has the unknown option {key!r}{suggestion(key, known)}")
    sources = [fields[key] for key in _IMAGE_KEYS if key in fields]
    if len(sources) != 1:
        raise InputError(f"an image part of {where} needs exactly one of {', '.join(_IMAGE_KEYS)}")
    source: Any = sources[0].get("url") if isinstance(sources[0], Mapping) else sources[0]
    return ImagePart(source, fields.get("max_pixels"))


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
