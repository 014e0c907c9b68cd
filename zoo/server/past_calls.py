"""The tool calls of earlier turns, as clients send them back."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jiter

from zoo.server.errors import ApiError


def with_readable_calls(messages: Sequence[Mapping[str, Any]], *, needs_mappings: bool) -> list[Mapping[str, Any]]:
    """A call that was cut off in a stream gets the arguments that it has so far, if the template needs a mapping."""
    return [
        {**message, "tool_calls": [_readable(call, needs_mappings) for call in calls]}
        if isinstance(message, Mapping) and isinstance(calls := message.get("tool_calls"), list)
        else message
        for message in messages
    ]


def _readable(call: Any, needs_mapping: bool) -> Any:
    function = call.get("function") if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(text := function.get("arguments"), str)):
        return call
    try:
        json.loads(text)
    except json.JSONDecodeError:
        if needs_mapping and text.startswith("{"):
            with contextlib.suppress(ValueError):
                so_far = jiter.from_json(text.encode(), partial_mode="trailing-strings")
                return {**call, "function": {**function, "arguments": so_far}}
    except ValueError as error:
        raise ApiError(400, "a call's arguments have an integer of thousands of digits", param="messages") from error
    return call
