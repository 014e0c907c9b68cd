"""What generation returns."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ToolCall:
    """A function that the model asks to have called."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}", compare=False)


@dataclass(frozen=True)
class Reply:
    """A finished reply. Two are equal if they say the same, however they were computed."""

    text: str  # the answer, without the thinking and the tool calls
    reasoning: str  # the thinking, or ""
    tokens: list[int]  # every generated id, the one that ended the reply included
    finish_reason: FinishReason
    prompt_tokens: int
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[float] | None = field(default=None, compare=False)  # of each token, if asked for
    top_logprobs: list[dict[int, float]] | None = field(default=None, compare=False)  # of the likeliest ids there
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which an earlier call had read
    drafted_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)
    prompt_token_ids: Sequence[int] = field(default=(), compare=False, repr=False)
    # If asked for, one for each token of the prompt. Nothing comes before the first, so it has None.
    prompt_logprobs: list[float | None] | None = field(default=None, compare=False, repr=False)
    prompt_top_logprobs: list[dict[int, float] | None] | None = field(default=None, compare=False, repr=False)
    reasoning_tokens: int = field(default=0, compare=False)  # of `tokens`, with the tags
    stop_reason: str | int | None = field(default=None, compare=False)  # of `stop` or `stop_token_ids`, if one ended it
    # The sources of the prompt's pictures, for the processor. It is no field, so that `asdict` gives only plain data.
    _media: ClassVar[Sequence[Any]] = ()

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to a conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Piece:
    """What one token adds to a reply. Text is held back while a character, stop string or call may be incomplete."""

    text: str = ""
    reasoning: str = ""
    reply: Reply | None = None  # on the last piece
    tool_calls: tuple[ToolCall, ...] = ()  # that this token completed
    token: int = 0
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None
    partial_call: ToolCall | None = None  # a long call that is still being written, with its arguments so far
    # With `logprobs`: the places in `Reply.tokens` of the tokens whose text begins in `text`.
    text_positions: tuple[int, ...] = ()
    # The first piece has these, as in `Reply`.
    prompt_token_ids: Sequence[int] = field(default=(), compare=False, repr=False)
    prompt_logprobs: list[float | None] | None = field(default=None, repr=False)
    prompt_top_logprobs: list[dict[int, float] | None] | None = field(default=None, repr=False)
