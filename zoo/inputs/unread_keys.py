"""Keys of messages and variables for the template that nothing would read, so that none is passed over in silence.

One that was surely meant to change the result is refused. Applications also keep their own notes in messages, so any
other key gets a warning, unless it is known to be such a note.
"""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from zoo.errors import InputError, suggestion
from zoo.inputs.labels import LOSS_KEYS
from zoo.inputs.messages import ARGUMENT_KEYS, REASONING_KEYS, Message
from zoo.inputs.template import ChatTemplate
from zoo.inputs.warn import warn

_MESSAGE_KEYS = ("role", "content", "tool_calls", "function_call", *REASONING_KEYS)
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
_KEYS_OF_PARTS = {"text", "value"}  # Templates look these up in parts, and not in the message that holds them.
_ABOUT_TRAINING = re.compile(r"(?<![a-z])(loss|weight|train|mask|label|learn)", re.IGNORECASE)
# Clients send these to every model, since some published template reads each.
_COMMON_VARIABLES = {"preserve_thinking", "clear_thinking", "thinking", "add_vision_id"}


def check_messages(messages: Sequence[Message], template: ChatTemplate, labels: bool) -> None:
    """Refuses or warns of the keys in normalised messages that neither zoo nor the template reads."""
    unread = set[str]()
    for index, message in enumerate(messages):
        where = f"message {index}"
        for key, advice in _MISPLACED.items():
            if _holds_something(message.get(key)) and not (key in ("tools", "functions") and key in template.keys):
                raise InputError(f'{where} has the key "{key}", which would be ignored; {advice}')
        trained = labels and message["role"] == "assistant"
        message_fields = {key: value for key, value in message.items() if key not in LOSS_KEYS}
        records = [(message_fields, (*_MESSAGE_KEYS, *_MISPLACED, *(LOSS_KEYS if trained else ())), where)]
        for call in message.get("tool_calls", ()):
            flat = call | call["function"]
            call_fields = {key: value for key, value in flat.items() if key != "arguments" or value}
            records.append((call_fields, _CALL_KEYS, f"a tool call of {where}"))
        for record, known, place in records:
            unknown = _unknown_keys(record, known, template, place)
            if trained and (loss_keys := [key for key in unknown if _changes_the_loss(key, record.get(key))]):
                raise InputError(
                    f'{place} has the key {loss_keys[0]!r}; to leave a turn untrained, give its message "loss": false'
                )
            unread |= unknown
        shows_reasoning = message["role"] == "assistant" and not template.keys.isdisjoint(REASONING_KEYS)
        if message.get("reasoning_content") and not shows_reasoning:
            unread.add("reasoning_content")
    if unread:
        warn(f"the chat template does not read {_quoted(unread)} in these messages, so the model does not see it")


def check_variables(variables: Mapping[str, Any], template: ChatTemplate) -> None:
    # zoo itself acts on an effort, and transformers gives every template the named tokens.
    unread = variables.keys() - template.variables - template.tokens.keys() - {"reasoning_effort"}
    if unknown := unread - _COMMON_VARIABLES:
        name = min(unknown)
        hint = suggestion(name[:60], template.variables)
        raise InputError(f"chat_template_kwargs has {name!r:.60}, which this model's template does not read{hint}")
    if unread:
        warn(f"this model's chat template does not read {_quoted(unread)}, so that changes nothing")


def _unknown_keys(record: Mapping[Any, Any], known: Collection[str], template: ChatTemplate, where: str) -> set[str]:
    """Returns the keys that neither zoo nor the template reads. A misspelling of an absent known key is refused."""
    unknown = {str(key)[:60] for key in record.keys() - {*known, *_NOTES, *(template.keys - _KEYS_OF_PARTS)}}
    absent = [key for key in known if key not in record]
    for key in sorted(unknown):
        if meant := difflib.get_close_matches(key.lower(), absent, n=1, cutoff=0.83):
            raise InputError(f"{where} has the unknown key {key!r} (did you mean {meant[0]}?)")
    return unknown


def _changes_the_loss(key: str, value: Any) -> bool:
    """Whether another trainer would go by this key to train less than the whole turn, or to weigh it."""
    if not _ABOUT_TRAINING.search(key) or isinstance(value, str):
        return False
    hides = "mask" in key.lower() and "loss" not in key.lower()
    return bool(value != (0 if hides else 1))


def _holds_something(value: Any) -> bool:
    return bool(value) if isinstance(value, (str, list, dict, int, type(None))) else True


def _quoted(names: Collection[str]) -> str:
    return ", ".join(map(repr, sorted(names)[:8]))
