"""Chat messages as APIs and people write them, brought into the one form that the templates expect."""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from zoo.errors import InputError, suggestion
from zoo.inputs import records
from zoo.inputs.parts import MediaPart, read_parts

Message = Mapping[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")  # OpenAI's, Llama's, LangChain's and Anthropic's
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def normalise(messages: Sequence[Any]) -> tuple[list[dict[str, Any]], list[MediaPart]]:
    """New messages for the template, and their images and videos in order. Content without any is a string."""
    plain, media = [], []
    for index, given in enumerate(messages):
        message, found = _message(records.shallow(given), f"message {index}")
        plain.append(message)
        media += found
    if not media and not any(
        message["content"].strip() or message.get("reasoning_content") or "tool_calls" in message for message in plain
    ):
        raise InputError("the prompt is empty; give some text or an image")
    return plain, media


def _message(given: Any, where: str) -> tuple[dict[str, Any], list[MediaPart]]:
    if not isinstance(given, Mapping):
        raise InputError(f'{where} must be a mapping with "role" and "content", not {type(given).__name__}')
    role = given.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"{where} has the role {role!r}{suggestion(role, _ROLES)}; use one of {', '.join(_ROLES)}")
    message = records.present(given)
    content = records.shallow(message.pop("content", None))
    message = records.deep(message) | {"role": _ROLES[role]}

    if calls := _tool_calls(message.pop("tool_calls", None), message.pop("function_call", None), where):
        message["tool_calls"] = calls
    if (reasoning := _take_reasoning(message)) is not None:
        message |= dict.fromkeys(REASONING_KEYS, reasoning)  # Each template reads one of them.
    refusal = message.pop("refusal", None)  # OpenAI returns the text of a refusal here, in place of the content.
    if "content" not in given and not (calls or reasoning or refusal):
        raise InputError(f'{where} has no "content"')
    if refusal and content and refusal != content:
        raise InputError(f'{where} has both "content" and "refusal"; keep one')

    if isinstance(content, (list, tuple)):
        content = list(map(records.shallow, content))
    parts = read_parts(refusal or content, where)
    media = [part for part in parts if isinstance(part, MediaPart)]
    if media and message["role"] not in ("user", "tool"):
        raise InputError(f"{where} has an image or video, and only user and tool messages can")
    listed = [{"type": "text", "text": part} if isinstance(part, str) else {"type": part.noun} for part in parts]
    return message | {"content": listed if media else "".join(map(str, parts))}, media


def _take_reasoning(message: dict[str, Any]) -> str | None:
    """Removes it from the message, under any of its names."""
    texts = []
    for key in REASONING_KEYS:
        value = message.pop(key, None)
        if isinstance(value, str):
            texts.append(value)
        elif value:
            warnings.warn(f'"{key}" in a message is not text, so the model does not see it', stacklevel=1)
    return next(filter(None, texts), "") if texts else None


def _tool_calls(calls: Any, function_call: Any, where: str) -> list[dict[str, Any]]:
    """`function_call` is the older form of a single call, which Qwen-Agent still writes."""
    listed = calls if isinstance(calls, list) else [calls] if calls else []
    return [_tool_call(call, where) for call in listed or ([function_call] if function_call else [])]


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    """Arguments become a mapping: APIs send them as JSON text, which some templates print and others iterate."""
    if not isinstance(call, Mapping):
        raise InputError(f"a tool call of {where} must be a mapping, not {call!r:.60}")
    call = records.present(call)
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call of {where} has no function name")
    function = records.present(function)
    arguments: Any = next((home[key] for home in (function, call) for key in ARGUMENT_KEYS if home.get(key)), {})
    return {**call, "type": "function", "function": {**function, "arguments": _parsed(arguments)}}


def _parsed(arguments: Any) -> Any:
    """Text that is not JSON stays text: a model did write it, and a template may print it as it is."""
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
