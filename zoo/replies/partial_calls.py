"""The arguments of a call that is still being written, as far as more text is not expected to change them."""

import re
from collections.abc import Mapping
from typing import Any, Protocol

import jiter

from zoo.replies.call_syntax import FUNCTION, OPEN
from zoo.replies.text import certain_length
from zoo.replies.tool_schemas import TextUse

_JSON_HEAD = re.compile(rf'\s*{OPEN}\s*\{{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"arguments"\s*:\s*(?={{)')
_XML_HEAD = re.compile(rf"\s*{OPEN}\s*{FUNCTION}([^<>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n")
_TAGS = ("<parameter", "</parameter", "<function", "</function", "<tool_call", "</tool_call")
_TAG = re.compile("|".join(_TAGS))
_END_OF_VALUE = re.compile(r"</parameter>(?=\s*<parameter=)")
_LONGEST_WORD = 16  # A shorter text may yet be a word such as "null".


class ValueReader(Protocol):
    def read_xml_value(self, name: str, text: str) -> Any: ...

    def read_json_value(self, name: str, value: Any) -> Any: ...

    def use_of_text(self, name: str) -> TextUse: ...


def read_partial_call(text: str, readers: Mapping[str, ValueReader]) -> tuple[str, dict[str, Any]] | None:
    """Returns the name and the arguments, of which the last may grow. None unless the call is written as usual."""
    head = _JSON_HEAD.match(text) or _XML_HEAD.match(text)
    if head is None or head[1] not in readers:
        return None
    read = _json_arguments if head.re is _JSON_HEAD else _xml_arguments
    try:
        return head[1], read(text[head.end() :], readers[head[1]])
    except ValueError:
        return None


def _beginning_of_json(text: str) -> Any:
    return jiter.from_json(
        text.encode(), partial_mode="trailing-strings", allow_inf_nan=False, catch_duplicate_keys=True
    )


def _json_arguments(text: str, reader: ValueReader) -> dict[str, Any]:
    written = _beginning_of_json(text)
    last = next(reversed(written), None)
    if last is not None and isinstance(written[last], str) and reader.use_of_text(last) == "never":
        del written[last]  # It will be read as another type once it is whole.
    return {key: reader.read_json_value(key, value) for key, value in written.items()}


def _xml_arguments(text: str, reader: ValueReader) -> dict[str, Any]:
    """Reads up to the first tag within a value, since only the whole call shows what such a tag means."""
    arguments: dict[str, Any] = {}
    position = 0
    while head := _PARAMETER.match(text, position):
        key, tag = head[1], _TAG.search(text, head.end())
        written = text[head.end() : tag.start() if tag else certain_length(text, _TAGS)].removesuffix("\n")
        if tag and (end := _END_OF_VALUE.match(text, tag.start())):
            arguments[key], position = reader.read_xml_value(key, written), end.end()
            continue
        use, bare = reader.use_of_text(key), written.strip()
        if len(bare) > _LONGEST_WORD:
            if use == "only" or (use == "also" and bare[0] not in '[{"-0123456789'):
                arguments[key] = written
            elif use == "never" and bare[0] in "[{":
                arguments[key] = _beginning_of_json(written)
        break
    return arguments
