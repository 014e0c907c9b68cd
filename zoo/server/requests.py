"""The bodies of OpenAI's two requests, and the jobs that they become."""

import copy
import dataclasses
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from zoo.engine.job import Job
from zoo.inputs.messages import normalise
from zoo.inputs.prompts import Prepared, as_prompts
from zoo.inputs.rendering import ReasoningEffort, TemplateOptions
from zoo.model import Model
from zoo.replies.call_syntax import OPEN
from zoo.sampling.options import parse_options
from zoo.sampling.settings import SamplingParams
from zoo.server.errors import ApiError
from zoo.server.policy import Policy

MAX_CHOICES = 32
_LONGEST_TOKEN = 64  # Characters that a prompt may have for each token of the context, before it is even tokenised.
_CHUNK_CHARACTERS = 1 << 17
# These fields are accepted and ignored, since they change no reply.
_IGNORED = {"user", "store", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "request_id"}
# These options of OpenAI, vLLM and SGLang are taken with the one value that describes what zoo does.
_NEUTRAL = {
    "frequency_penalty": 0,
    "logit_bias": {},
    "echo": False,
    "best_of": 1,
    "suffix": "",
    "modalities": ["text"],
    "min_tokens": 0,
    "length_penalty": 1,
    "use_beam_search": False,
    "priority": 0,
    "stop_token_ids": [],
    "bad_words": [],
    "include_stop_str_in_output": False,
    "skip_special_tokens": False,
    "include_reasoning": True,
    "separate_reasoning": True,
}
# Some clients keep every number as a float.
_Integer = Annotated[int, BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)
    adds_special_tokens: ClassVar[bool]  # around the prompt; a chat template writes its own

    model: str | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: _Integer | None = Field(None, ge=1, le=MAX_CHOICES)
    max_tokens: _Integer | None = None
    temperature: float | None = None
    top_k: _Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: _Integer | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            parsed = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            param = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(400, f"{param or 'the body'}: {first['msg']}", param=param) from error
        _refuse_unsupported(parsed.model_extra, _IGNORED, {**_NEUTRAL, "add_special_tokens": cls.adds_special_tokens})
        stream_keys = {"include_usage", "include_obfuscation", "continuous_usage_stats"}
        _refuse_unsupported(parsed.stream_options, stream_keys, {}, "stream_options.")
        stops = [parsed.stop] if isinstance(parsed.stop, str) else parsed.stop or []
        if len(stops) > 16 or any(len(stop) > 200 for stop in stops):
            raise ApiError(400, "stop takes up to 16 strings of up to 200 characters", param="stop")
        return parsed

    def _options(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        names = set(_Body.model_fields) - {"model", "stream", "stream_options", "n"}
        return {**defaults, **self.model_dump(include=names, exclude_none=True)}

    def _job(self, model: Model, prompts: list[Prepared], settings: SamplingParams) -> Job:
        seeds = [None if settings.seed is None else settings.seed + index for index in range(self.n or 1)]
        per_choice = [settings if seed is None else dataclasses.replace(settings, seed=seed) for seed in seeds]
        repeated = [prompt for prompt in prompts for _ in per_choice]
        return model._admission.job(model._driver.engine, repeated, per_choice * len(prompts))


class ChatBody(_Body):
    adds_special_tokens = False

    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: _Integer | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: _Integer | None = None
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | str | None = None
    # vLLM and Alibaba's own API take these variables of the template at the top of the request.
    documents: list[dict[str, Any]] | None = None
    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None
    # vLLM's newer and older way to ask for a schema.
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | None = None

    def job(self, model: Model, policy: Policy, defaults: Mapping[str, Any]) -> Job:
        reader = copy.copy(model._reader)
        settings, rendering = self._parse_options(defaults, model._admission.defaults.sampling)
        if opening := self._forced_call_opening("<function=" in reader.template_for(rendering).source):
            rendering = _before_forced_call(rendering)

        normalised, media = normalise(self.messages)
        policy.check_media(media)
        _check_length(_text_in([normalised, self.tools, rendering.variables]), model)
        reader.most_pixels = policy.max_request_pixels
        prompt = reader.prepare(self.messages, rendering)
        ids = prompt.ids + reader.require_vocabulary().encode(opening)
        prompt = dataclasses.replace(prompt, ids=ids, opening=opening, one_call=self.parallel_tool_calls is False)
        return self._job(model, [prompt], settings)

    def _parse_options(
        self, defaults: Mapping[str, Any], sampling: SamplingParams
    ) -> tuple[SamplingParams, TemplateOptions]:
        options = self._options(defaults)
        default_thinking = options.pop("thinking", None)
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.logprobs or self.top_logprobs:
            options["logprobs"] = self.top_logprobs or 0
        options |= self.model_dump(include={"reasoning_effort", "add_generation_prompt", "continue_final_message"})
        options |= {
            "json_schema": self._schema(),
            "tools": None if self.tool_choice == "none" else self.tools,
            "chat_template_kwargs": self._template_kwargs(),
        }
        settings, rendering = parse_options(options, sampling)
        if default_thinking is not None:
            rendering = dataclasses.replace(rendering, default_thinking=default_thinking)
        return settings, rendering

    def _template_kwargs(self) -> dict[str, Any]:
        nested = self.chat_template_kwargs or {}
        at_top = self.model_dump(include={"documents", "enable_thinking", "preserve_thinking"}, exclude_none=True)
        if conflicts := [name for name, value in at_top.items() if nested.get(name, value) != value]:
            name = conflicts[0]
            raise ApiError(400, f"{name} and chat_template_kwargs.{name} disagree; give one of them", param=name)
        return at_top | nested

    def _schema(self) -> Any:
        structured = self.structured_outputs or {}
        _refuse_unsupported(structured, {"json", "json_object"}, {}, "structured_outputs.")
        any_object = {"type": "object"} if structured.get("json_object") else None
        from_format = _schema_in(self.response_format or {"type": "text"})
        candidates = (from_format, self.guided_json, structured.get("json"), any_object)
        schemas = [schema for schema in candidates if schema is not None]
        if len(schemas) > 1:
            raise ApiError(400, "give only one of response_format, structured_outputs and guided_json")
        return schemas[0] if schemas else None

    def _forced_call_opening(self, xml: bool) -> str:
        """Returns the start of a tool call, which forces that call when it ends the prompt. Empty if none is forced."""
        if self.tool_choice in (None, "auto", "none"):
            return ""
        names = [_function_name(tool) for tool in self.tools or ()]
        name = None if self.tool_choice == "required" else _function_name(self.tool_choice) or ""
        if not names or not (name is None or name in names):
            raise ApiError(400, "tool_choice must name one of tools", param="tool_choice")
        if xml:
            return f"{OPEN}\n<function" + (f"={name}>\n" if name else "")
        return f'{OPEN}\n{{"name":' + (f' {json.dumps(name)}, "arguments":' if name else "")


class TextBody(_Body):
    adds_special_tokens = True

    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: _Integer | None = None

    def job(self, model: Model, policy: Policy, defaults: Mapping[str, Any]) -> Job:
        options = self._options({"max_tokens": 16, **defaults})
        options |= {"raw": True, "thinking": None, "logprobs": self.logprobs}
        settings, rendering = parse_options(options, model._admission.defaults.sampling)
        given = as_prompts(self.prompt)
        if not 0 < len(given) * (self.n or 1) <= MAX_CHOICES:
            raise ApiError(400, f"prompts times n must be from 1 to {MAX_CHOICES}", param="prompt")
        for prompt in given:
            _check_length(prompt, model)
        prompts = [
            dataclasses.replace(prompt, verbatim=True) for prompt in model._reader.prepare_each(given, rendering)
        ]
        return self._job(model, prompts, settings)


def _refuse_unsupported(
    fields: Mapping[str, Any] | None, accepted: Collection[str], neutral: Mapping[str, Any], prefix: str = ""
) -> None:
    """Refuses a key that is not `accepted`, unless it is null or has its `neutral` value."""
    for key, value in (fields or {}).items():
        if value is not None and key not in accepted and value != neutral.get(key):
            name = f"{prefix}{key:.60}"
            only = f", except as {json.dumps(neutral[key])}" if key in neutral else ""
            raise ApiError(400, f"{name} is not supported{only}", "unsupported_parameter", name)


def _schema_in(response_format: Mapping[str, Any]) -> Any:
    """Returns the schema that a response_format asks for, or None for free text."""
    kind, wrapper = response_format.get("type"), response_format.get("json_schema")
    if kind == "text":
        _refuse_unsupported(response_format, {"type"}, {}, "response_format.")
        return None
    if kind == "json_object":  # llama.cpp's clients put a schema here.
        _refuse_unsupported(response_format, {"type", "schema", "strict"}, {}, "response_format.")
        return response_format.get("schema") or {"type": "object"}
    if kind != "json_schema" or not isinstance(wrapper, dict):
        raise ApiError(
            400, "response_format must be text, json_object, or json_schema with one", param="response_format"
        )
    _refuse_unsupported(response_format, {"type", "json_schema", "strict"}, {}, "response_format.")
    _refuse_unsupported(
        wrapper, {"name", "title", "description", "schema", "strict"}, {}, "response_format.json_schema."
    )
    return {} if wrapper.get("schema") is None else wrapper["schema"]


def _before_forced_call(rendering: TemplateOptions) -> TemplateOptions:
    """Turns thinking off, because a forced call has to begin a new turn of the assistant."""
    if not rendering.add_generation_prompt:
        raise ApiError(
            400,
            "a forced call begins a new turn, so it cannot be combined with continue_final_message, "
            "or with add_generation_prompt false",
            param="tool_choice",
        )
    variables = {**(rendering.chat_template_kwargs or {}), "enable_thinking": False}
    return dataclasses.replace(rendering, chat_template_kwargs=variables)


def _function_name(tool: Any) -> str | None:
    function = tool.get("function")
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def _check_length(prompt: Sequence[Any], model: Model) -> None:
    """Refuse what is far too long, without tokenising more of it than that takes."""
    context, count = model.config.context_length, len(prompt)
    if isinstance(prompt, str) and 2 * context < count <= _LONGEST_TOKEN * context:
        encode = model._reader.require_vocabulary().encode
        chunks = (prompt[start : start + _CHUNK_CHARACTERS] for start in range(0, count, _CHUNK_CHARACTERS))
        counts = itertools.accumulate(len(encode(chunk)) for chunk in chunks)
        count = next((total for total in counts if total > 2 * context), 0)
    if count > 2 * context:
        raise ApiError(
            400, f"the prompt is far longer than the model's context of {context:,} tokens", "context_length_exceeded"
        )


def _text_in(value: Any) -> str:
    if isinstance(value, Mapping):
        value = list(value.values())
    return "".join(map(_text_in, value)) if isinstance(value, list) else value if isinstance(value, str) else ""
