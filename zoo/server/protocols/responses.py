"""OpenAI's /v1/responses, with no stored state."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from zoo.inputs.rendering import ReasoningEffort
from zoo.replies.reply import Reply
from zoo.server.errors import ApiError
from zoo.server.events import Block, Event
from zoo.server.protocols.base import (
    OPENAI_BOOKKEEPING,
    GenerationBody,
    Integer,
    Json,
    Part,
    Response,
    new_id,
    refuse_unsupported,
    with_one_system_message,
)
from zoo.server.protocols.choices import Sampling
from zoo.server.protocols.logprobs import TokenWriter
from zoo.server.served import GenerationRequest, Served, Work

STATELESS = "this server stores nothing; send the whole conversation as input"
_NEEDS_STORAGE = ("store", "previous_response_id", "conversation", "prompt", "background")
_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_DELTA_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Text(Part):
    text: str


class _Message(Part):
    type: Literal["message"]
    role: str
    content: str | list[dict[str, Any]]


class _Reasoning(Part):
    type: Literal["reasoning"]
    content: list[_Text] | None = None
    summary: list[_Text] | None = None


class _Call(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _CallOutput(Part):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: str | list[dict[str, Any]]


class _Reference(Part):
    type: Literal["item_reference"]


def _with_type(item: Any) -> Any:
    """A message and a reference may leave their type out."""
    if isinstance(item, dict) and not item.get("type"):
        return {**item, "type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}
    return item


_Item = Annotated[
    _Message | _Reasoning | _Call | _CallOutput | _Reference, Field(discriminator="type"), BeforeValidator(_with_type)
]


class _ReasoningOptions(Part):
    effort: ReasoningEffort | None = None


class _TextOptions(Part):
    format: dict[str, Any] | None = None


class ResponsesBody(GenerationBody, Sampling):
    ignored = OPENAI_BOOKKEEPING | {"stream_options", "max_tool_calls"}  # The last counts only built-in tools.
    neutral: ClassVar = {"truncation": "disabled", "store": False, "background": False}

    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: Integer | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _ReasoningOptions | None = None
    text: _TextOptions | None = None
    include: list[str] | None = None
    top_logprobs: Integer | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def check(self) -> None:
        for name in _NEEDS_STORAGE:
            if (self.model_extra or {}).get(name):
                raise ApiError(400, f"{name} is not supported: {STATELESS}", "unsupported_parameter", name)
        super().check()
        if self.reasoning:  # The thinking itself is given, in place of any summary.
            neutral = {"context": "auto", "mode": "standard"}
            refuse_unsupported(self.reasoning.model_extra, {"summary", "generate_summary"}, "reasoning.", neutral)
        refuse_unsupported(self.text.model_extra if self.text else None, {"verbosity"}, "text.")

    def request(self) -> GenerationRequest:
        options = self.sampling() | self.model_dump(
            include={"tool_choice", "parallel_tool_calls", "chat_template_kwargs"}
        )
        options |= {
            "max_tokens": self.max_output_tokens,
            "tools": list(map(_chat_tool, self.tools or ())) or None,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "json_schema": _schema_in(self.text.format) if self.text and self.text.format else None,
        }
        if self.top_logprobs or "message.output_text.logprobs" in (self.include or ()):
            options["logprobs"] = self.top_logprobs or 0
        messages = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else _messages(self.input)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return GenerationRequest(self.model, options, with_one_system_message([*system, *messages]))

    def response(self, served: Served, work: Work) -> "ResponsesResponse":
        return ResponsesResponse(self, served, work)


def _chat_tool(tool: Json) -> Json:
    if tool.get("type") != "function" or not isinstance(tool.get("name"), str):
        message = f'a tool must be of type "function" and have a name, and this is of type {tool.get("type")!r:.60}'
        raise ApiError(400, message, "unsupported_parameter", "tools")
    function = {key: tool[key] for key in ("name", "description", "parameters", "strict") if tool.get(key) is not None}
    return {"type": "function", "function": function}


def _schema_in(form: Json) -> Any:
    refuse_unsupported(form, {"type", "name", "description", "schema", "strict"}, "text.format.")
    if form.get("type") not in ("text", "json_object", "json_schema"):
        raise ApiError(400, "text.format must be of type text, json_object or json_schema", param="text")
    return {"text": None, "json_object": {"type": "object"}, "json_schema": form.get("schema") or {}}[form["type"]]


def _messages(items: Sequence[_Item]) -> list[Json]:
    """The reasoning, the text and the calls of one turn are items of their own, which become one message."""
    messages: list[Json] = []

    def assistant(*closed_by: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, closed_by)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        if isinstance(item, _Reference):
            raise ApiError(400, f"item_reference is not supported: {STATELESS}", "unsupported_parameter", "input")
        if isinstance(item, _Reasoning):
            if thinking := "\n\n".join(part.text for part in item.content or item.summary or ()):
                assistant("reasoning_content", "content", "tool_calls")["reasoning_content"] = thinking
        elif isinstance(item, _Call):
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            assistant().setdefault("tool_calls", []).append(call)
        elif isinstance(item, _CallOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.role == "assistant":
            assistant("content")["content"] = item.content
        else:
            messages.append({"role": item.role, "content": item.content})
    return messages


class ResponsesResponse(Response):
    def __init__(self, body: ResponsesBody, served: Served, work: Work) -> None:
        settings = work.settings
        self._tokens = TokenWriter(served.model._reader.require_vocabulary())
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._item_id = ""
        self._logprobs: list[Json] = []  # of the open item
        self._response: Json = {
            "id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": work.model_name,
            "status": "in_progress", "error": None, "incomplete_details": None, "usage": None, "store": False,
            "instructions": body.instructions, "metadata": (body.model_extra or {}).get("metadata") or {},
            "tools": body.tools or [], "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False, "max_output_tokens": body.max_output_tokens,
            "temperature": settings.temperature, "top_p": settings.top_p, "truncation": "disabled",
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
        }  # fmt: skip

    def _message(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _as_it_stands(self) -> Json:
        return {**self._response, "output": list(self._output)}

    def start(self) -> Iterator[Json]:
        return (self._message(kind, response=self._as_it_stands()) for kind in ("created", "in_progress"))

    def messages(self, event: Event) -> Iterator[Json]:
        for action, block, added in event.changes:
            if action == "open":
                yield from self._open(block)
            elif action == "grow":
                logprobs = list(map(self._tokens.entry, event.text_logprobs)) if block.kind == "text" else []
                self._logprobs += logprobs
                yield self._about_text(block, "delta", logprobs, delta=added)
            else:
                yield from self._close(block)
        if reply := event.piece.reply:
            self._finish(reply)
            yield self._message(self._response["status"], response=self._as_it_stands())

    def failure(self, error: ApiError) -> Iterator[Json]:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._message("failed", response=self._as_it_stands())

    def whole(self, events: Sequence[Event]) -> Json:
        return [message for event in events for message in self.messages(event)][-1]["response"]

    def _place(self, block: Block) -> Json:
        within = {} if block.call else {"content_index": 0}
        return {"item_id": self._item_id, "output_index": block.number, **within}

    def _about_text(self, block: Block, stage: str, logprobs: list[Json], **fields: Any) -> Json:
        fields |= {"logprobs": logprobs} if block.kind == "text" else {}
        return self._message(f"{_DELTA_EVENTS[block.kind]}.{stage}", **self._place(block), **fields)

    def _open(self, block: Block) -> Iterator[Json]:
        self._item_id, self._logprobs = new_id(_ID_PREFIXES[block.kind]), []
        yield self._message("output_item.added", output_index=block.number, item=self._item(block, "in_progress"))
        if not block.call:
            yield self._message("content_part.added", **self._place(block), part=self._part(block, ""))

    def _close(self, block: Block) -> Iterator[Json]:
        if block.call:
            yield self._about_text(block, "done", [], arguments=block.text, name=block.call.name)
        else:
            yield self._about_text(block, "done", self._logprobs, text=block.text)
            yield self._message("content_part.done", **self._place(block), part=self._part(block, block.text))
        self._output.append(self._item(block, "incomplete" if block.is_cut_off else "completed"))
        yield self._message("output_item.done", output_index=block.number, item=self._output[-1])

    def _part(self, block: Block, text: str) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self._logprobs)}

    def _item(self, block: Block, status: str) -> Json:
        is_new, item = status == "in_progress", {"id": self._item_id, "status": status}
        if block.call:
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": "" if is_new else block.text}
            return {"type": "function_call", **item, **call}
        content = [] if is_new else [self._part(block, block.text)]
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _finish(self, reply: Reply) -> None:
        is_cut_off = reply.finish_reason == "length"
        self._response |= {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": len(reply.tokens),
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": reply.prompt_tokens + len(reply.tokens),
            },
        }
