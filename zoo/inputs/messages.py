"""Chat messages as APIs and people write them, brought into the one form that the templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from zoo.errors import InputError, suggestion
from zoo.inputs.parts import MediaPart, read_parts

Message = Mapping[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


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
        parts = read_parts(message.get("content"), where)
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
