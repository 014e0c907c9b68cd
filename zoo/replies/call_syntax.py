"""Reading one tool call, as Qwen3 writes it (JSON) or as Qwen3.5 does (XML), from text that may still grow.

    <tool_call>                                     <tool_call>
    {"name": "note", "arguments": {"title": "A"}}   <function=note>
    </tool_call>                                    <parameter=title>
                                                    A
                                                    </parameter>
                                                    </function>
                                                    </tool_call>

Models drop tags, and XML values are not escaped, so a value may hold any tag. A call is mended where one reading is
clear, and is left as text where two are possible. No verdict is given that more text could change.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zoo.replies.reply import ToolCall
from zoo.replies.tool_schemas import ToolSchema, mapping_of, parse_json

OPEN, CLOSE, FUNCTION = "<tool_call>", "</tool_call>", "<function="
_END_FUNCTION, _END_PARAMETER = "</function>", "</parameter>"
_NAME = r"(?P<name>[^<>\n]+)>"

_HEAD = re.compile(rf"(?:{OPEN}\s*)?(?:{FUNCTION}{_NAME}\s*|(?=<parameter=))")
_UNFINISHED_HEAD = re.compile(rf"(?:{OPEN}\s*)?(?:<[^<>\n]*)?\Z")
_JSON_HEAD = re.compile(rf"{OPEN}\s*(?={{)")
_STRING_OR_TAG = re.compile(rf'"(?:[^"\\]++|\\.?)*+"?|({OPEN}|{CLOSE})', re.DOTALL)
# The first two kinds of tag begin a call.
_TAG = re.compile(
    rf"{OPEN}(?=\s*(?:{{|{FUNCTION}))|{FUNCTION}[^<>\n]+>(?=\s*(?:<parameter=[^<>\n]+>|{_END_FUNCTION}))"
    rf"|<parameter={_NAME}|{_END_PARAMETER}|{_END_FUNCTION}|{CLOSE}"
)
_PARAMETER = re.compile(rf"\s*<parameter={_NAME}")
_CLOSING_TAGS = re.compile(rf"(?P<parameter>{_END_PARAMETER})?(?P<function>\s*{_END_FUNCTION})?(?P<call>\s*{CLOSE})?")
_ELEMENT = re.compile(rf"<parameter[\s>]|{_END_PARAMETER}")
_QUOTED_FUNCTION = re.compile(rf"{FUNCTION}[^<>\n]+>\s*<parameter=.*?{_END_FUNCTION}", re.DOTALL)
_LAST_CLOSING_TAG = re.compile(r"</(\w*)[^<>\n]*>?\s*\Z")
_TAG_IN_LAST_LINE = re.compile(r"</?(?:parameter|function|tool_call)>[^\n]*\s*\Z")
_JOINED_PARAMETER = re.compile(rf"(?<=[^\s'\"`])<parameter={_NAME}")
_JSON_FIELD = re.compile(r'\{\s*"(?:name|arguments)"')
_NO_SCHEMA = ToolSchema({})


@dataclass(frozen=True)
class ParsedCall:
    """The text up to `end` is this call, or stays text if `call` is None."""

    end: int
    call: ToolCall | None = None


def read_call(text: str, start: int, schemas: Mapping[str, ToolSchema], last: bool, cut_off: bool) -> ParsedCall | None:
    """Reads the call whose `OPEN` or `FUNCTION` is at `start`. Returns None if it needs more text, unless `last`.

    A call at the very end may lack its closing tag, unless the reply was `cut_off`.
    """
    if head := _JSON_HEAD.match(text, start):
        return _read_json(text, head.end(), schemas, last, cut_off)
    if not last and _UNFINISHED_HEAD.match(text, start):
        return None
    if head := _HEAD.match(text, start):
        return _XmlReader(text, head, schemas).read(last, cut_off)
    return ParsedCall(start + 1)


def _read_json(
    text: str, start: int, schemas: Mapping[str, ToolSchema], last: bool, cut_off: bool
) -> ParsedCall | None:
    """Reads a JSON call, whose body ends at the first tag outside its strings."""
    tag = next((match for match in _STRING_OR_TAG.finditer(text, start) if match[1]), None)
    if tag is None and (cut_off or not last):
        return ParsedCall(len(text)) if last else None
    body = text[start : tag.start() if tag else len(text)].rstrip()
    call = _json_call(body, schemas)
    if call is None:  # A stray quote may have hidden the end, so the search for calls goes on from the beginning.
        return ParsedCall(start)
    return ParsedCall(tag.end() if tag and tag[1] == CLOSE else start + len(body), call)


def _json_call(body: str, schemas: Mapping[str, ToolSchema]) -> ToolCall | None:
    try:
        fields = parse_json(body)
        name = fields.pop("name", None)
        written = fields.pop("arguments" if "arguments" in fields else "parameters", None)
        arguments = {} if written in (None, "", []) else parse_json(written) if isinstance(written, str) else written
    except (ValueError, RecursionError):
        return None
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        return None
    schema = schemas.get(name, _NO_SCHEMA)
    if any(_may_be_arguments(key, value, written, schema) for key, value in fields.items()):
        return None
    return ToolCall(name, {key: schema.read_json_value(key, value) for key, value in arguments.items()})


def _may_be_arguments(key: str, value: Any, arguments: Any, schema: ToolSchema) -> bool:
    """Whether a field beside the `arguments` arguments may be a misplaced one, or hold them all."""
    if (key, value) == ("type", "function") or (key == "id" and arguments is not None):
        return False
    if schema.provides_for(key):
        return True
    return key not in ("id", "index", "type") if arguments is None else not arguments and isinstance(value, dict)


def is_within_json_call(line: str) -> bool:
    """Whether a line that began a JSON call has stopped inside a string, so that a call from here on is only quoted."""
    field = _JSON_FIELD.search(line.rpartition(f"}}{CLOSE}")[2])
    return field is not None and re.sub(r"\\.", "", field.string[field.start() :]).count('"') % 2 == 1


class _XmlReader:
    """Walks over the tags after a call's head, and decides for each whether it is structure or part of a value."""

    def __init__(self, text: str, head: re.Match[str], schemas: Mapping[str, ToolSchema]) -> None:
        self._text, self._head = text, head
        self._name = (head["name"] or "").strip()
        self._schema = schemas.get(self._name, _NO_SCHEMA)
        self._wrapped = head[0].startswith(OPEN)
        self._ambiguous = not self._name or not (self._wrapped or self._name in schemas)
        self._arguments: list[tuple[str, Any]] = []
        self._joined_names: list[str] = []  # of parameter tags in values, with no space before them
        self._key: str | None = None  # of the value that is being read, which begins at `_value_start`
        self._value_start = head.end()

    def read(self, last: bool, cut_off: bool) -> ParsedCall | None:
        text = self._text
        position = self._head.end()
        if first := _PARAMETER.match(text, position):
            position = self._begin_value(first)
        quoted: list[str] = []  # the closing tags that are awaited by a call which the value quotes
        # Closing tags of which some are missing. They end the call unless the value turns out to go on.
        ending: re.Match[str] | None = None
        while tag := _TAG.search(text, position):
            position = tag.end()
            if tag[0] == _END_PARAMETER and tag[0] not in quoted and text[tag.start() - 1] == "\n":
                quoted.clear()  # The quoted call has no value to close, so it was only the beginning of one.
            if tag[0].startswith((OPEN, FUNCTION)):
                if ending and self._can_end_at(ending, tag.start()):
                    return self._finish(ending)
                quoted.append(CLOSE if tag[0] == OPEN else _END_FUNCTION)
            elif quoted:
                if tag["name"]:
                    quoted.append(_END_PARAMETER)
                elif tag[0] in quoted:
                    while quoted.pop() != tag[0]:
                        pass
            elif tag["name"]:
                if self._begins_parameter(tag):
                    self._end_value(tag.start(), closed=False)
                    self._ambiguous |= (
                        _follows_a_word(tag) or ending is not None or not self._schema.expects(tag["name"].strip())
                    )
                    position, ending = self._begin_value(tag), None
            elif tag[0] == _END_PARAMETER and (following := _PARAMETER.match(text, position)):
                self._end_value(tag.start(), closed=True)
                position, ending = self._begin_value(following), None
            else:
                closing = _CLOSING_TAGS.match(text, tag.start())
                assert closing
                position = closing.end()
                if closing["function"] and closing["call"] and (closing["parameter"] or self._key is None):
                    return self._finish(closing)
                if (closing["function"] or closing["call"]) and (
                    not ending or closing["parameter"] or _tag_count(closing) >= _tag_count(ending)
                ):
                    ending = closing
        if not last:
            return None
        if ending and self._can_end_at(ending, len(text)) and (ending["call"] or not cut_off):
            return self._finish(ending)
        # All that follows belongs to the unfinished value. A head with no parameter may only have been mentioned.
        return ParsedCall(self._head.end() if self._key is None else len(text))

    def _can_end_at(self, ending: re.Match[str], following: int) -> bool:
        """Whether these closing tags end the call. A lone one within a sentence may as well be part of a value."""
        if self._key is None or _tag_count(ending) > 1:
            return True
        return not (self._text[ending.end() : following].strip() or _follows_a_word(ending))

    def _begins_parameter(self, tag: re.Match[str]) -> bool:
        """Whether this tag opens a parameter. If values have their own lines, a tag in mid-line is only mentioned."""
        text = self._text
        begins_or_ends_a_line = not _line_before(tag).strip() or (
            text.startswith("\n", tag.end()) and self._schema.expects(tag["name"].strip())
        )
        return begins_or_ends_a_line or not text.startswith("\n", self._value_start)

    def _begin_value(self, tag: re.Match[str]) -> int:
        self._key, self._value_start = tag["name"].strip(), tag.end()
        return tag.end()

    def _end_value(self, end: int, closed: bool, mended: bool = False) -> None:
        """Stores the current value. `closed`: it has its closing tag. `mended`: a closing tag after that is missing."""
        written = self._text[self._value_start : end]
        if self._key is None:  # Whatever stands here has lost its name.
            self._ambiguous |= closed or bool(written.strip())
            return
        value = self._schema.read_xml_value(self._key, written.removeprefix("\n").removesuffix("\n"))
        self._arguments.append((self._key, value))
        # An empty line where the closing tag should be may be the value's last line break, or the tag's.
        self._ambiguous |= not closed and isinstance(value, str) and written.endswith("\n\n")
        self._ambiguous |= not closed and _ends_in_a_misspelt_tag(written)
        self._ambiguous |= (mended or not closed) and bool(_TAG_IN_LAST_LINE.search(written))
        self._joined_names += _JOINED_PARAMETER.findall(_QUOTED_FUNCTION.sub("", written))
        self._ambiguous |= isinstance(value, str) and _holds_a_nameless_value(written)

    def _finish(self, closing: re.Match[str]) -> ParsedCall:
        self._end_value(closing.start(), closed=bool(closing["parameter"]), mended=not closing["function"])
        argument_names = {key for key, _ in self._arguments}
        self._ambiguous |= any(
            self._schema.provides_for(name) and name not in argument_names for name in self._joined_names
        )
        if self._ambiguous or not (self._wrapped or closing["call"]):
            return ParsedCall(closing.end())
        try:
            return ParsedCall(closing.end(), ToolCall(self._name, mapping_of(self._arguments)))
        except ValueError:
            return ParsedCall(closing.end())


def _tag_count(closing: re.Match[str]) -> int:
    return sum(map(bool, closing.groups()))


def _line_before(tag: re.Match[str]) -> str:
    return tag.string[tag.string.rfind("\n", 0, tag.start()) + 1 : tag.start()]


def _follows_a_word(tag: re.Match[str]) -> bool:
    """Whether a tag stands as a word of a sentence does, after another and a space."""
    line = _line_before(tag)
    return line.endswith(" ") and bool(line.strip()) and not line.rstrip().endswith(">")


def _ends_in_a_misspelt_tag(written: str) -> bool:
    """Whether an unclosed value ends in a closing tag, such as </param>, of an element that it never opened."""
    tag = _LAST_CLOSING_TAG.search(written)
    return tag is not None and not re.search(rf"<{tag[1]}[\s>]", written)


def _holds_a_nameless_value(written: str) -> bool:
    """Whether a value looks like two, of which the second has lost its opening tag.

    It does if it holds a closing tag that stands as its own does, and that closes no element or call which it quotes.
    """
    open_elements = 0
    for tag in _ELEMENT.finditer(_QUOTED_FUNCTION.sub("", written)):
        if tag[0] != _END_PARAMETER:
            open_elements += 1
        elif open_elements:
            open_elements -= 1
        elif tag.string.endswith("\n", 0, tag.start()) or not written.endswith("\n"):
            return True
    return False
