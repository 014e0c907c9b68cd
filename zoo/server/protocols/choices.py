"""What OpenAI's chat and completions have in common: their options, and a response that is a list of choices."""

import abc
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import Field

from zoo.replies.reply import Reply
from zoo.server.errors import ApiError
from zoo.server.events import Event
from zoo.server.protocols.base import (
    OPENAI_BOOKKEEPING,
    GenerationBody,
    Integer,
    Json,
    Part,
    Response,
    new_id,
    refuse_unsupported,
)
from zoo.server.protocols.logprobs import TokenWriter
from zoo.server.served import MAX_CHOICES, Served, Work

# These options of OpenAI, vLLM and SGLang are taken with the one value that describes what zoo does.
NEUTRAL = {
    "echo": False, "best_of": 1, "suffix": "", "modalities": ["text"], "length_penalty": 1, "use_beam_search": False,
    "priority": 0, "bad_words": [], "include_stop_str_in_output": False, "skip_special_tokens": False,
    "include_reasoning": True, "separate_reasoning": True,
}  # fmt: skip


class Sampling(Part):
    """The fields that are options of `generate` under the same names. Every protocol takes them."""

    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: Integer | None = None
    min_tokens: Integer | None = None
    thinking_token_budget: Integer | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[Integer] | None = None
    ignore_eos: bool | None = None

    def sampling(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in Sampling.model_fields}
        if self.stop is not None:  # OpenAI takes an empty string for none.
            options["stop"] = list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        return options


class ChoicesBody(GenerationBody, Sampling, abc.ABC):
    ignored = OPENAI_BOOKKEEPING | {"store", "verbosity", "prediction"}

    stream_options: dict[str, Any] | None = None
    n: Integer | None = Field(None, ge=1, le=MAX_CHOICES)
    max_tokens: Integer | None = None
    response_format: dict[str, Any] | None = None
    # These are vLLM's, which has a newer and an older way to ask for a form.
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    prompt_logprobs: Integer | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    def options(self) -> dict[str, Any]:
        lengths = {"max_tokens": self.max_tokens, "prompt_logprobs": self.prompt_logprobs}
        return self.sampling() | lengths | self._answer_format()

    def _answer_format(self) -> dict[str, Any]:
        structured = self.structured_outputs or {}
        refuse_unsupported(structured, {"json", "json_object", "regex", "choice"}, "structured_outputs.")
        any_object = {"type": "object"} if structured.get("json_object") else None
        from_format = _schema_in(self.response_format or {"type": "text"})
        candidates = {
            "json_schema": (from_format, self.guided_json, structured.get("json"), any_object),
            "regex": (self.guided_regex, structured.get("regex")),
            "choices": (self.guided_choice, structured.get("choice")),
        }
        given = [(name, value) for name, values in candidates.items() for value in values if value is not None]
        if len(given) > 1:
            raise ApiError(400, "give only one of response_format, structured_outputs and the guided_ fields")
        return dict(given)


def _schema_in(response_format: Mapping[str, Any]) -> Any:
    """Returns the schema that a response_format asks for, or None for free text."""
    kind, wrapper = response_format.get("type"), response_format.get("json_schema")
    if kind == "text":
        refuse_unsupported(response_format, {"type"}, "response_format.")
        return None
    if kind == "json_object":  # llama.cpp's clients put a schema here.
        refuse_unsupported(response_format, {"type", "schema", "strict"}, "response_format.")
        return response_format.get("schema") or {"type": "object"}
    if kind != "json_schema" or not isinstance(wrapper, dict):
        raise ApiError(
            400, "response_format must be text, json_object, or json_schema with one", param="response_format"
        )
    refuse_unsupported(response_format, {"type", "json_schema", "strict"}, "response_format.")
    refuse_unsupported(wrapper, {"name", "title", "description", "schema", "strict"}, "response_format.json_schema.")
    return {} if wrapper.get("schema") is None else wrapper["schema"]


class ChoicesResponse(Response):
    names_its_events = False
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    has_prompt_in_choices: ClassVar[bool]  # or else, as vLLM's chat does, beside them

    def __init__(self, body: ChoicesBody, served: Served, work: Work) -> None:
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": work.model_name}
        self._body, self._work = body, work
        self._tokens = TokenWriter(served.model._reader.require_vocabulary(), bool(body.return_tokens_as_token_ids))
        self._replies: dict[int, Reply] = {}
        self._begun: set[int] = set()

    @abc.abstractmethod
    def _content(self, events: Sequence[Event], is_first: bool, is_streamed: bool) -> Json:
        """Returns the fields of a choice for some of its events: its text, message or delta, and its logprobs."""

    def messages(self, event: Event) -> Iterator[Json]:
        has_tokens = self._body.return_token_ids or event.piece.prompt_logprobs or event.piece.logprob is not None
        if event.changes or event.piece.reply or has_tokens:
            yield self._response(self.chunk_kind, [[event]], is_streamed=True)

    def end(self) -> Iterator[Json | str]:
        if (self._body.stream_options or {}).get("include_usage"):
            yield {**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()}
        yield "[DONE]"

    def failure(self, error: ApiError) -> Iterable[Json]:
        return [error.for_openai()]

    def whole(self, events: Sequence[Event]) -> Json:
        by_choice = defaultdict[int, list[Event]](list)
        for event in events:
            by_choice[event.choice].append(event)
        choices = [by_choice[index] for index in sorted(by_choice)]
        return self._response(self.whole_kind, choices, is_streamed=False) | {"usage": self._usage()}

    def _response(self, kind: str, choices: Sequence[Sequence[Event]], is_streamed: bool) -> Json:
        response: Json = {**self._head, "object": kind, "choices": []}
        for events in choices:
            index, reply = events[0].choice, events[-1].piece.reply
            is_first = index not in self._begun
            self._begun.add(index)
            choice: Json = {"index": index, "finish_reason": reply and reply.finish_reason}
            choice |= self._content(events, is_first, is_streamed)
            if reply:
                self._replies[index] = reply
                choice |= {} if reply.stop_reason is None else {"stop_reason": reply.stop_reason}
            if self._body.return_token_ids:
                choice["token_ids"] = [event.piece.token for event in events if not reply or reply.tokens]
            if is_first:
                (choice if self.has_prompt_in_choices else response).update(self._prompt_fields(events[0]))
            response["choices"].append(choice)
        return response

    def _prompt_fields(self, first: Event) -> Json:
        ids = first.piece.prompt_token_ids
        fields: Json = {"prompt_token_ids": ids} if self._body.return_token_ids else {}
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._tokens.of_prompt(first.piece)
        return fields

    def _usage(self) -> Json:
        replies = self._replies.values()
        first_of_prompts = [reply for index, reply in self._replies.items() if not index % self._work.per_prompt]
        prompt_tokens = sum(reply.prompt_tokens for reply in first_of_prompts)
        completion_tokens = sum(len(reply.tokens) for reply in replies)
        accepted = sum(reply.accepted_tokens for reply in replies)
        drafted = sum(reply.drafted_tokens for reply in replies)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in first_of_prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(reply.reasoning_tokens for reply in replies),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }
