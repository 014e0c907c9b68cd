"""Taking tool calls out of a reply as it arrives. What is not clearly a call stays text."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from zoo.replies.call_syntax import CLOSE, FUNCTION, OPEN, ParsedCall, is_within_json_call, read_call
from zoo.replies.held_calls import HeldFunction, read_held_call
from zoo.replies.partial_calls import ValueReader, read_partial_call
from zoo.replies.reply import ToolCall
from zoo.replies.text import certain_length
from zoo.replies.tool_schemas import ToolSchema
from zoo.sampling.tool_choice import Function

_START = re.compile(f"{OPEN}|{FUNCTION}")
# A shorter call is only given whole, so that it can still turn out to be text.
_SHORTEST_PARTIAL_CALL = 200
_GROWTH = 1 + 1 / 64  # of a call before it is read again, which keeps the cost linear


class _Segmenter:
    """Cuts text into calls and what lies between them. A call's text begins with the white space before it."""

    def __init__(
        self, tools: Sequence[Mapping[str, Any]], held_functions: Mapping[str, HeldFunction] | None = None
    ) -> None:
        self._schemas = {function.name: ToolSchema(function.schema) for function in map(Function.of, tools)}
        self._held_functions = held_functions
        self.readers: Mapping[str, ValueReader] = self._schemas if held_functions is None else held_functions
        self._held = ""
        self._line = ""  # what has been released of the line on which `_held` begins
        self._undecided_length = 0  # of `_held`, when it was last found to be an unfinished call

    def add(self, text: str, last: bool, cut_off: bool) -> Iterator[tuple[str, ToolCall | None]]:
        held = self._held = self._held + text
        # A long call is read again only when it may have ended or has doubled, so that its cost stays linear.
        if not (last or len(held) >= 2 * self._undecided_length or CLOSE in held[-len(text) - len(CLOSE) + 1 :]):
            return
        released = position = 0
        while start := _START.search(held, position):
            if (parsed := self._read(start, last, cut_off)) is None:
                break
            if parsed.call:
                before = held[released : start.start()].rstrip()
                yield before, None
                yield held[released + len(before) : parsed.end], parsed.call
                released = parsed.end
            position = parsed.end
        rest = held[released : start.start() if start else len(held)]
        if not last:
            rest = (rest if start else rest[: certain_length(rest, [OPEN, FUNCTION])]).rstrip()
        self._line = self._last_line(held[: released + len(rest)])
        self._held = held[released + len(rest) :]
        self._undecided_length = len(self._held) if start else 0
        yield rest, None

    @property
    def unfinished_call(self) -> str:
        return self._held if self._undecided_length else ""

    def _read(self, start: re.Match[str], last: bool, cut_off: bool) -> ParsedCall | None:
        if self._held_functions is not None:
            return read_held_call(start.string, start.start(), self._held_functions, last)
        if is_within_json_call(self._last_line(start.string[: start.start()])):
            return ParsedCall(start.end())
        return read_call(start.string, start.start(), self._schemas, last, cut_off)

    def _last_line(self, held: str) -> str:
        return held.rpartition("\n")[2] if "\n" in held else self._line + held


def unfinished_call(text: str) -> str:
    """Returns the end of `text`, from a call that it opens and does not close."""
    _, tag, rest = text.rpartition(CLOSE)[2].partition(OPEN)
    return tag + rest


class CallScanner:
    """Takes the calls out of an answer, with the white space around them."""

    def __init__(
        self, tools: Sequence[Mapping[str, Any]], held_functions: Mapping[str, HeldFunction] | None = None
    ) -> None:
        """`held_functions` are those of the grammar, if the reply is held to one."""
        self._segmenter = _Segmenter(tools, held_functions)
        self._after_call = False
        self._partial: ToolCall | None = None
        self._partial_length = 0  # of the call's text, when it was last read

    def add(self, text: str, last: bool, cut_off: bool) -> tuple[str, list[ToolCall]]:
        """Returns the text that can be shown now, and the calls that are complete."""
        shown = ""
        calls = []
        for segment, call in self._segmenter.add(text, last, cut_off):
            if call:
                calls.append(call)
                self._after_call = True
            elif segment.strip() or not self._after_call:
                shown += segment
                self._after_call = False
        if calls and self._partial and self._partial.name == calls[0].name:
            calls[0] = dataclasses.replace(calls[0], id=self._partial.id)
        if shown or calls:
            self._partial, self._partial_length = None, 0
        return shown, calls

    def partial_call(self) -> ToolCall | None:
        """Returns the long call that is being written, if it has grown. It has the id that the whole one will."""
        text = self._segmenter.unfinished_call
        if len(text) < max(_SHORTEST_PARTIAL_CALL, _GROWTH * self._partial_length):
            return None
        self._partial_length = len(text)
        if (read := read_partial_call(text, self._segmenter.readers)) is None:
            return None
        self._partial = dataclasses.replace(self._partial, arguments=read[1]) if self._partial else ToolCall(*read)
        return self._partial


class ThinkingCallScanner:
    """Finds the calls on which a turn ends when the model forgot to close its thinking. Any others are drafts."""

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        self._segmenter = _Segmenter(tools)
        self._calls: list[ToolCall] = []  # that nothing has followed yet
        self._text_of_calls = ""

    def add(self, text: str, last: bool, turn_unfinished: bool) -> tuple[str, list[ToolCall]]:
        """Returns the reasoning that can be shown now and, with the `last` of it, the calls if the turn ends there."""
        shown = ""
        for segment, call in self._segmenter.add(text, last, turn_unfinished):
            if call:
                self._calls.append(call)
            if call or (self._calls and not segment.strip()):
                self._text_of_calls += segment
            else:
                shown += self._text_of_calls + segment
                self._calls, self._text_of_calls = [], ""
        if last and turn_unfinished:
            return shown + self._text_of_calls, []
        return shown, self._calls if last else []
