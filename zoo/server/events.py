"""The one stream of events that every protocol translates: a reply as blocks that open, grow and close."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from zoo.replies.reply import Piece, ToolCall

Kind = Literal["reasoning", "text", "call"]


class Scored(NamedTuple):
    token: int
    logprob: float
    top: Mapping[int, float]


@dataclass
class Block:
    kind: Kind
    number: int  # among the blocks of its choice
    text: str = ""  # so far; for a call, its arguments as JSON
    call: ToolCall | None = None
    call_number: int = 0  # among the calls of its choice
    is_cut_off: bool = False  # by the limit on tokens, or because the model broke off a call


class Change(NamedTuple):
    action: Literal["open", "grow", "close"]
    block: Block
    added: str = ""


class Event(NamedTuple):
    """What one token did to one choice. The last one has `piece.reply`."""

    choice: int
    piece: Piece
    changes: list[Change]
    text_logprobs: list[Scored]  # of the tokens in `piece.text`


@dataclass
class _Choice:
    open: Block | None = None
    blocks: int = 0
    calls: int = 0
    scored: list[Scored] = field(default_factory=list)

    def changes(self, piece: Piece, partial_call: ToolCall | None) -> Iterator[Change]:
        yield from self._add_text("reasoning", piece.reasoning)
        yield from self._add_text("text", piece.text)
        for call in piece.tool_calls:
            yield from self._add_call(call, _dump(call.arguments))
            yield from self._close(is_cut_off=False)
        if partial_call:
            arguments = _beginning_of(partial_call.arguments)
            # A value that can no longer be read is left out of a partial call, and what was sent of it stands.
            if not (self._is_open(partial_call) and self.open and not arguments.startswith(self.open.text)):
                yield from self._add_call(partial_call, arguments)
        if piece.reply:
            yield from self._close(is_cut_off=piece.reply.finish_reason == "length" or None)

    def _add_text(self, kind: Kind, text: str) -> Iterator[Change]:
        if text:
            if not (self.open and self.open.kind == kind):
                yield from self._begin(Block(kind, self.blocks))
            yield from self._grow(text)

    def _is_open(self, call: ToolCall) -> bool:
        return bool(self.open and self.open.call and self.open.call.id == call.id)

    def _add_call(self, call: ToolCall, arguments: str) -> Iterator[Change]:
        if self._is_open(call) and self.open and not arguments.startswith(self.open.text):
            call = ToolCall(call.name, call.arguments)  # What was sent cannot be taken back, so this is another call.
        if not self._is_open(call):
            yield from self._begin(Block("call", self.blocks, call=call, call_number=self.calls))
            self.calls += 1
        assert self.open
        self.open.call = call
        yield from self._grow(arguments[len(self.open.text) :])

    def _begin(self, block: Block) -> Iterator[Change]:
        yield from self._close()
        self.open = block
        self.blocks += 1
        yield Change("open", block)

    def _grow(self, text: str) -> Iterator[Change]:
        if text and self.open:
            self.open.text += text
            yield Change("grow", self.open, text)

    def _close(self, is_cut_off: bool | None = None) -> Iterator[Change]:
        """Unless it is said otherwise, a call that is still open is cut off, and a text is not."""
        if block := self.open:
            block.is_cut_off = block.kind == "call" if is_cut_off is None else is_cut_off
            self.open = None
            yield Change("close", block)


class Events:
    def __init__(self, *, is_streamed: bool) -> None:
        """Only a stream has calls before they are whole."""
        self._is_streamed = is_streamed
        self._choices = defaultdict[int, _Choice](_Choice)

    def of(self, index: int, piece: Piece) -> Event:
        choice = self._choices[index]
        if piece.logprob is not None:
            choice.scored.append(Scored(piece.token, piece.logprob, piece.top_logprobs or {}))
        if choice.open and choice.open.call and _ends_within_a_call(piece):  # The client has that call's beginning.
            piece = dataclasses.replace(piece, text="", text_positions=())
        changes = list(choice.changes(piece, piece.partial_call if self._is_streamed else None))
        return Event(index, piece, changes, [choice.scored[position] for position in piece.text_positions])


def _ends_within_a_call(piece: Piece) -> bool:
    return bool(piece.reply and piece.reply.finish_reason == "length" and not piece.tool_calls)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _beginning_of(value: Any) -> str:
    """Returns the JSON of a value whose last part may still grow, up to where that can change it."""
    if isinstance(value, str):
        return _dump(value)[:-1]
    if isinstance(value, dict):
        whole = [f"{_dump(key)}: {_dump(item)}" for key, item in list(value.items())[:-1]]
        growing = [f"{_dump(key)}: {_beginning_of(item)}" for key, item in list(value.items())[-1:]]
        return "{" + ", ".join(whole + growing)
    if isinstance(value, list):
        return "[" + ", ".join([*map(_dump, value[:-1]), *map(_beginning_of, value[-1:])])
    return ""
