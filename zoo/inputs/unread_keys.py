"""Keys of messages and variables for the template that nothing would read, so that none is passed over in silence.

One that was surely meant to change the result is refused. Applications also keep their own notes in messages, so any
other key gets a warning, unless it is known to be such a note.
"""

import difflib
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from zoo.errors import InputError, suggestion
from zoo.inputs.labels import LOSS_KEYS
from zoo.inputs.messages import ARGUMENT_KEYS, REASONING_KEYS, Message
from zoo.inputs.template import ChatTemplate

_MESSAGE_KEYS = ("role", "content", "tool_calls", "function_call", *REASONING_KEYS, *LOSS_KEYS)
_CALL_KEYS = ("function", *ARGUMENT_KEYS)
_NOTES = {
    *("id", "type", "name", "index", "status", "tool_call_id", "call_id", "function_id", "tool_name", "timestamp"),
    *("annotations", "metadata", "cache_control", "parsed", "parsed_arguments", "provider_specific_fields"),
}
_MISPLACED = {
    **dict.fromkeys(
        ("image", "images", "image_url", "video", "videos", "video_url", "files", "attachments"),
        'put each picture into "content", as a part such as {"type": "image", "image": ...}',
    ),
    **dict.fromkeys(("audio", "audios"), "these models take no audio"),
    **dict.fromkeys(("prefix", "partial"), "use continue_final_message"),
    **dict.fromkeys(("tools", "functions"), "give tools beside the messages"),
}
_ABOUT_TRAINING = re.compile("loss|weight|train|mask|label|learn", re.IGNORECASE)
# Clients send these to every model, since some published template reads each.
_COMMON_VARIABLES = {"preserve_thinking", "clear_thinking", "thinking", "add_vision_id"}


def check_messages(messages: Sequence[Message], template: ChatTemplate, labels: bool) -> None:
    """Takes normalised messages."""
    unread = set[str]()
    for index, message in enumerate(messages):
        where = f"message {index}"
        for key, advice in _MISPLACED.items():
            if _holds_something(message.get(key)) and not (key in ("tools", "functions") and key in template.keys):
                raise InputError(f'{where} has the key "{key}", which would be ignored; {advice}')
        unknown = _unknown(message, (*_MESSAGE_KEYS, *_MISPLACED), template, where)
        for key in filter(_ABOUT_TRAINING.search, unknown if labels else ()):
            raise InputError(f'{where} has the key {key!r:.60}; to keep a turn out of the loss, write "loss": false')
        unread |= unknown
        for call in message.get("tool_calls", ()):
            unread |= _unknown(call | call["function"], _CALL_KEYS, template, f"a tool call of {where}")
        shows_reasoning = message["role"] == "assistant" and not template.keys.isdisjoint(REASONING_KEYS)
        if message.get("reasoning_content") and not shows_reasoning:
            unread.add("reasoning_content")
    if unread:
        _warn(f"the chat template does not read {_listed(unread)} in these messages, so the model does not see it")


def check_variables(variables: Mapping[str, Any], template: ChatTemplate) -> None:
    # zoo itself acts on an effort, and transformers gives every template the named tokens.
    unread = variables.keys() - template.variables - template.tokens.keys() - {"reasoning_effort"}
    for name in sorted(unread - _COMMON_VARIABLES):
        hint = suggestion(name[:60], template.variables)
        raise InputError(f"chat_template_kwargs has {name!r:.60}, which this model's template does not read{hint}")
    if unread:
        _warn(f"this model's chat template does not read {_listed(unread)}, so that changes nothing")


def _unknown(record: Mapping[Any, Any], known: Collection[str], template: ChatTemplate, where: str) -> set[str]:
    """The keys that neither zoo nor the template reads. A misspelling of a known one is refused."""
    unknown = {str(key)[:60] for key in record.keys() - {*known, *_NOTES, *template.keys}}
    for key in sorted(unknown):
        for meant in difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.83):
            raise InputError(f"{where} has the unknown key {key!r} (did you mean {meant}?)")
    return unknown


def _holds_something(value: Any) -> bool:
    return bool(value) if isinstance(value, (str, list, dict, int, type(None))) else True


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, sorted(names)[:8]))


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
