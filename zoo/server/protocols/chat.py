"""OpenAI's /v1/chat/completions."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from zoo.inputs.rendering import ReasoningEffort
from zoo.server.errors import ApiError
from zoo.server.events import Change, Event
from zoo.server.protocols.base import Integer, Json, Part
from zoo.server.protocols.choices import NEUTRAL, ChoicesBody, ChoicesResponse
from zoo.server.served import GenerationRequest, Served, Work


class Templating(Part):
    """The fields that say how messages become a prompt."""

    tools: list[dict[str, Any]] | None = None
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | str | None = None
    # vLLM and Alibaba's own API take these variables of the template at the top of the request.
    documents: list[dict[str, Any]] | None = None
    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None

    def templating(self) -> dict[str, Any]:
        nested = self.chat_template_kwargs or {}
        at_top = self.model_dump(include={"documents", "enable_thinking", "preserve_thinking"}, exclude_none=True)
        if conflicts := [name for name, value in at_top.items() if nested.get(name, value) != value]:
            name = conflicts[0]
            raise ApiError(400, f"{name} and chat_template_kwargs.{name} disagree; give one of them", param=name)
        options = self.model_dump(
            include={"tools", "reasoning_effort", "add_generation_prompt", "continue_final_message"}
        )
        return options | {"chat_template_kwargs": at_top | nested}


class ChatBody(ChoicesBody, Templating):
    neutral: ClassVar = {**NEUTRAL, "add_special_tokens": False}

    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: Integer | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Integer | None = None

    def request(self) -> GenerationRequest:
        options = self.options() | self.templating() | self.model_dump(include={"tool_choice", "parallel_tool_calls"})
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.logprobs or self.top_logprobs:
            options["logprobs"] = self.top_logprobs or 0
        return GenerationRequest(self.model, options, self.messages, n=self.n or 1)

    def response(self, served: Served, work: Work) -> "ChatResponse":
        return ChatResponse(self, served, work)


class ChatResponse(ChoicesResponse):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    has_prompt_in_choices = False

    def _content(self, events: Sequence[Event], is_first: bool, is_streamed: bool) -> Json:
        text = "".join(event.piece.text for event in events)
        calls = _calls([change for event in events for change in event.changes if change.block.call], is_streamed)
        message: Json = {"role": "assistant", "content": text} if is_first else {"content": text} if text else {}
        if reasoning := "".join(event.piece.reasoning for event in events):
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}  # Clients look for one or the other.
        if calls:
            message |= {"tool_calls": calls} | ({} if text or is_streamed else {"content": None})
        entries = [self._tokens.entry(scored) for event in events for scored in event.text_logprobs]
        has_logprobs = entries or (not is_streamed and events[0].piece.logprob is not None)
        logprobs = {"content": entries, "refusal": None} if has_logprobs else None
        return {"delta" if is_streamed else "message": message, "logprobs": logprobs}


def _calls(changes: Sequence[Change], is_streamed: bool) -> list[Json]:
    calls: dict[int, Json] = {}
    for action, block, added in changes:
        assert block.call
        if action == "close":
            continue
        position = {"index": block.call_number} if is_streamed else {}
        call = calls.setdefault(block.call_number, {**position, "function": {"arguments": ""}})
        if action == "open":
            call |= {"id": block.call.id, "type": "function", "function": {"name": block.call.name, "arguments": ""}}
        call["function"]["arguments"] += added
    return list(calls.values())
