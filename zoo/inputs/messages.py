"""Chat messages as APIs and people write them, brought into the one form that the templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from zoo.errors import InputError, suggestion
from zoo.inputs import records
from zoo.inputs.parts import MediaPart, read_parts
from zoo.inputs.warn import warn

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
    """Returns new messages for the template, and their media in order. Content without media becomes a string."""
    normalised, media = [], []
    for index, raw in enumerate(messages):
        message, message_media = _normalise_message(records.to_plain(raw), f"message {index}")
        normalised.append(message)
        media += message_media
    if not media and not any(
        message["content"].strip() or message.get("reasoning_content") or "tool_calls" in message
        for message in normalised
    ):
        raise InputError("the prompt is empty; give some text or an image")
    return normalised, media


def _normalise_message(raw: Any, where: str) -> tuple[dict[str, Any], list[MediaPart]]:
    if not isinstance(raw, Mapping):
        raise InputError(f'{where} must be a mapping with "role" and "content", not {type(raw).__name__}')
    if "role" not in raw and "content" not in raw:
        cure = "" if raw else "; under Trainer, set remove_unused_columns=False"
        raise InputError(
            f'{where} needs "role" and "content", and has the keys {list(raw)!s:.80}. A data set\'s row goes to '
            f"model.processor, and has messages, prompt, text or input_ids{cure}"
        )
    role = raw.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"{where} has the role {role!r}{suggestion(role, _ROLES)}; use one of {', '.join(_ROLES)}")
    message = records.without_nulls(raw)
    content = records.to_plain(message.pop("content", None))
    message = records.to_plain_deep(message) | {"role": _ROLES[role]}

    if calls := _tool_calls(message.pop("tool_calls", None), message.pop("function_call", None), where):
        message["tool_calls"] = calls
    if (reasoning := _pop_reasoning(message)) is not None:
        message |= dict.fromkeys(REASONING_KEYS, reasoning)  # Each template reads one of them.
    refusal = message.pop("refusal", None)  # OpenAI returns the text of a refusal here, in place of the content.
    if "content" not in raw and not (calls or reasoning or refusal):
        raise InputError(f'{where} has no "content"')
    if refusal and content and refusal != content:
        raise InputError(f'{where} has both "content" and "refusal"; keep one')

    if isinstance(content, (list, tuple)):
        content = list(map(records.to_plain, content))
    parts = read_parts(refusal or content, where)
    media = [part for part in parts if isinstance(part, MediaPart)]
    if media and message["role"] not in ("user", "tool"):
        raise InputError(f"{where} has an image or video, and only user and tool messages can")
    template_parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": part.noun} for part in parts
    ]
    return message | {"content": template_parts if media else "".join(map(str, parts))}, media


def _pop_reasoning(message: dict[str, Any]) -> str | None:
    """Removes the reasoning from the message, under any of its names, and returns it."""
    texts = []
    for key in REASONING_KEYS:
        value = message.pop(key, None)
        if isinstance(value, str):
            texts.append(value)
        elif value:
            warn(f'"{key}" in a message is not text, so the model does not see it')
    return next(filter(None, texts), "") if texts else None


def _tool_calls(calls: Any, function_call: Any, where: str) -> list[dict[str, Any]]:
    """Returns the normalised calls. `function_call` is the older form of one call, which Qwen-Agent still writes."""
    if calls and isinstance(calls, list):
        return [_tool_call(call, where) for call in calls]
    single = calls or function_call
    return [_tool_call(single, where)] if single else []


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    """Returns the call with its arguments as a mapping. APIs send JSON text, which some templates cannot iterate."""
    if not isinstance(call, Mapping):
        raise InputError(f"a tool call of {where} must be a mapping, not {call!r:.60}")
    call = records.without_nulls(call)
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call of {where} has no function name")
    function = records.without_nulls(function)
    arguments: Any = next((record[key] for record in (function, call) for key in ARGUMENT_KEYS if record.get(key)), {})
    return {**call, "type": "function", "function": {**function, "arguments": _parse_arguments(arguments)}}


def _parse_arguments(arguments: Any) -> Any:
    """Parses JSON text. Other text is kept, since a model did write it and a template may print it as it is."""
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
