"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from zoo.inputs.rendering import ReasoningEffort
from zoo.replies.reply import Reply
from zoo.server.errors import ApiError
from zoo.server.events import Block, Event
from zoo.server.protocols.base import (
    Body,
    GenerationBody,
    Integer,
    Json,
    Part,
    QueryBody,
    Response,
    RunTask,
    new_id,
    refuse_unsupported,
    with_one_system_message,
)
from zoo.server.protocols.choices import Sampling
from zoo.server.served import GenerationRequest, Served, Work

_SIGNATURE = "unsigned"  # Clients drop thinking that has none. It is not checked when it comes back.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Text(Part):
    type: Literal["text"]
    text: str


class _Base64(Part):
    type: Literal["base64"]
    media_type: str
    data: str


class _Url(Part):
    type: Literal["url"]
    url: str


class _Image(Part):
    type: Literal["image"]
    source: Annotated[_Base64 | _Url, Field(discriminator="type")]


class _PlainText(Part):
    type: Literal["text"]
    data: str


class _Document(Part):
    type: Literal["document"]
    source: _PlainText
    title: str | None = None
    context: str | None = None


class _Thinking(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[_Text | _Image | _Document, Field(discriminator="type")]] | None = None
    is_error: bool | None = None


_Block = Annotated[_Text | _Image | _Document | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(Part):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Part):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] | None = None
    strict: bool | None = None


class _ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingOptions(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Integer | None = None


class _Format(Part):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Part):
    effort: ReasoningEffort | None = None
    format: _Format | None = None


class _Conversation(Body, Sampling):
    ignored = frozenset(
        {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "user_profile_id", "workspace_id"}
    )
    neutral: ClassVar = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}

    messages: list[_Message] = Field(min_length=1)
    system: str | list[_Text] | None = None
    max_tokens: Integer | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingOptions | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the earlier place of `output_config.format`
    chat_template_kwargs: dict[str, Any] | None = None

    def request(self) -> GenerationRequest:
        output = self.output_config or _OutputConfig()
        refuse_unsupported(output.model_extra, (), "output_config.")
        thinks = None if self.thinking is None else self.thinking.type != "disabled"
        messages = [message for turn in self.messages for message in _chat_messages(turn)]
        if self.system:
            messages.insert(0, {"role": "system", "content": _parts(self.system)})
        form = output.format or self.output_format
        own_names = {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "thinking_token_budget": self.thinking and self.thinking.budget_tokens,
            "reasoning_effort": output.effort if thinks else None,
            "json_schema": form.json_schema if form else None,
            "tools": list(map(_chat_tool, self.tools or ())) or None,
            "continue_final_message": self.messages[-1].role == "assistant" or None,
            "chat_template_kwargs": self.chat_template_kwargs,
            **(_chat_tool_choice(self.tool_choice) if self.tool_choice else {}),
        }
        options = self.sampling() | {name: value for name, value in own_names.items() if value is not None}
        return GenerationRequest(
            self.model,
            options,
            with_one_system_message(messages),
            fallbacks={"thinking": False},
            prefers_thinking=thinks,
        )


class MessagesBody(_Conversation, GenerationBody):
    def response(self, served: Served, work: Work) -> "MessagesResponse":
        return MessagesResponse(work)


class CountTokensBody(_Conversation, QueryBody):
    def answer(self, served: Served, run: RunTask) -> Json:
        return {"input_tokens": len(served.token_ids(self.request()))}


def _chat_tool(tool: _Tool) -> Json:
    function: Json = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    function |= {"examples": tool.input_examples, "strict": tool.strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _chat_tool_choice(choice: _ToolChoice) -> Json:
    renamed = {"any": "required", "tool": {"type": "function", "name": choice.name}}
    return {
        "tool_choice": renamed.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }


def _parts(content: str | Iterable[Part]) -> list[Any]:
    """Returns the texts and pictures among the blocks. Texts that follow each other are paragraphs."""
    if isinstance(content, str):
        return [content]
    parts: list[Any] = []
    for block in content:
        if isinstance(block, _Image):
            source = block.source
            url = source.url if isinstance(source, _Url) else f"data:{source.media_type};base64,{source.data}"
            parts.append({"type": "image", "image": url})
        elif isinstance(block, (_Text, _Document)):
            texts = [block.text] if isinstance(block, _Text) else [block.title, block.context, block.source.data]
            parts.append("\n\n" * bool(parts and isinstance(parts[-1], str)) + "\n\n".join(filter(None, texts)))
    return parts


def _chat_messages(turn: _Message) -> Iterator[Json]:
    """The results of tools are blocks of a user's turn here, and become messages of their own."""
    blocks = [] if isinstance(turn.content, str) else turn.content
    results = [block for block in blocks if isinstance(block, _ToolResult)]
    for result in results:
        content = ["Error: "] * bool(result.is_error) + _parts(result.content or "")
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    message: Json = {"role": turn.role, "content": _parts(turn.content)}
    if thinking := "\n\n".join(block.thinking for block in blocks if isinstance(block, _Thinking) and block.thinking):
        message["reasoning_content"] = thinking
    if uses := [block for block in blocks if isinstance(block, _ToolUse)]:
        message["tool_calls"] = [{"id": use.id, "function": {"name": use.name, "arguments": use.input}} for use in uses]
    if len(results) < len(blocks) or not results:
        yield message


class MessagesResponse(Response):
    def __init__(self, work: Work) -> None:
        usage = {"input_tokens": len(work.prompts[0].ids), "output_tokens": 0}
        self._message: Json = {
            "id": new_id("msg_"), "type": "message", "role": "assistant", "model": work.model_name, "content": [],
            "stop_reason": None, "stop_sequence": None, "usage": usage,
        }  # fmt: skip

    def start(self) -> Iterable[Json]:
        return [{"type": "message_start", "message": self._message}]

    def messages(self, event: Event) -> Iterator[Json]:
        for action, block, added in event.changes:
            index = {"index": block.number}
            if action == "open":
                yield {"type": "content_block_start", **index, "content_block": _content(block, is_empty=True)}
            elif action == "grow":
                kind, key = _DELTAS[block.kind]
                yield {"type": "content_block_delta", **index, "delta": {"type": kind, key: added}}
            else:
                if block.kind == "reasoning":
                    delta = {"type": "signature_delta", "signature": _SIGNATURE}
                    yield {"type": "content_block_delta", **index, "delta": delta}
                yield {"type": "content_block_stop", **index}
        if reply := event.piece.reply:
            yield {"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)}
            yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Iterable[Json]:
        return [error.for_anthropic()]

    def whole(self, events: Sequence[Event]) -> Json:
        reply = events[-1].piece.reply
        assert reply
        blocks = (change.block for event in events for change in event.changes if change.action == "close")
        content = [_content(block, is_empty=False) for block in blocks]
        return {**self._message, "content": content, **_ending(reply), "usage": _usage(reply)}


def _content(block: Block, is_empty: bool) -> Json:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": {} if is_empty else call.arguments}
    text = "" if is_empty else block.text
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": "" if is_empty else _SIGNATURE}
    return {"type": "text", "text": text}


def _ending(reply: Reply) -> Json:
    if reply.finish_reason == "stop" and isinstance(reply.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_reason}
    reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
    return {"stop_reason": reasons[reply.finish_reason], "stop_sequence": None}


def _usage(reply: Reply) -> Json:
    """Anthropic counts cached tokens apart from the others."""
    return {
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(reply.tokens),
    }
