"""The bodies of OpenAI's two requests, and the jobs that they become."""

import copy
import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from zoo.generation.engine import Engine
from zoo.generation.options import parse_options
from zoo.generation.request import Job
from zoo.generation.settings import Sampling
from zoo.generation.tools import OPEN
from zoo.inputs.messages import normalise
from zoo.inputs.prompts import Prepared, as_prompts
from zoo.server.policy import Policy
from zoo.server.problems import Problem

MOST_CHOICES = 32
_LONGEST_TOKEN = 64  # Characters that a prompt may have for each token of the context, before it is even tokenised.
_SLICE = 1 << 17  # characters
# What these ask for changes no reply, or is the default.
_IGNORED = {"user", "store", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"}
_NEUTRAL = {"frequency_penalty": 0, "logit_bias": {}, "echo": False, "best_of": 1, "suffix": "", "modalities": ["text"]}


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    model: str | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: int | None = Field(None, ge=1, le=MOST_CHOICES)
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            parsed = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            param = str(first["loc"][0]) if first["loc"] else None
            raise Problem(400, f"{param or 'the body'}: {first['msg']}", param=param) from error
        for name, value in (parsed.model_extra or {}).items():
            if value is not None and name not in _IGNORED and value != _NEUTRAL.get(name):
                raise Problem(400, f"{name:.60} is not supported", "unsupported_parameter", name[:60])
        stops = [parsed.stop] if isinstance(parsed.stop, str) else parsed.stop or []
        if len(stops) > 16 or any(len(stop) > 200 for stop in stops):
            raise Problem(400, "stop takes up to 16 strings of up to 200 characters", param="stop")
        return parsed

    def _options(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        names = set(_Body.model_fields) - {"model", "stream", "stream_options", "n"}
        return {**defaults, **self.model_dump(include=names, exclude_none=True)}

    def _job(self, engine: Engine, prompts: list[Prepared], settings: Sampling) -> Job:
        count, seed = self.n or 1, settings.seed
        each = [settings if seed is None else dataclasses.replace(settings, seed=seed + i) for i in range(count)]
        return engine.job([prompt for prompt in prompts for _ in each], each * len(prompts))

    def job(self, engine: Engine, policy: Policy, defaults: Mapping[str, Any]) -> Job:
        raise NotImplementedError


class ChatBody(_Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[Literal["enable_thinking"], bool] | None = None

    def job(self, engine: Engine, policy: Policy, defaults: Mapping[str, Any]) -> Job:
        options, reader = self._options(defaults), copy.copy(engine.reader)
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.reasoning_effort is not None and (self.reasoning_effort == "none" or reader.can_think):
            options["thinking"] = self.reasoning_effort != "none"
        if self.chat_template_kwargs:
            options["thinking"] = self.chat_template_kwargs["enable_thinking"]
        if self.logprobs or self.top_logprobs:
            options["logprobs"] = self.top_logprobs or 0
        options |= {"json_schema": self._schema(), "tools": None if self.tool_choice == "none" else self.tools}
        if opening := self._opening(reader.writes_xml_calls):
            options["thinking"] = False
        settings, rendering = parse_options(options, engine.defaults.sampling)

        plain, media = normalise(self.messages)
        policy.check_media(media)
        _check_length(_text_in([plain, self.tools]), engine)
        reader.most_pixels = policy.max_request_pixels
        prompt = reader.prepare(self.messages, rendering)
        ids = prompt.ids + reader.require_vocabulary().encode(opening)
        prompt = dataclasses.replace(prompt, ids=ids, opening=opening, one_call=self.parallel_tool_calls is False)
        return self._job(engine, [prompt], settings)

    def _schema(self) -> Any:
        form = self.response_format or {"type": "text"}
        if form.get("type") in ("text", "json_object"):
            return None if form["type"] == "text" else {"type": "object"}
        if form.get("type") != "json_schema" or not isinstance(wrapper := form.get("json_schema"), dict):
            raise Problem(
                400, "response_format must be text, json_object, or json_schema with one", param="response_format"
            )
        return {} if wrapper.get("schema") is None else wrapper["schema"]

    def _opening(self, xml: bool) -> str:
        """A call is forced by beginning it."""
        if self.tool_choice in (None, "auto", "none"):
            return ""
        names = [_function_name(tool) for tool in self.tools or ()]
        name = None if self.tool_choice == "required" else _function_name(self.tool_choice) or ""
        if not names or not (name is None or name in names):
            raise Problem(400, "tool_choice must name one of tools", param="tool_choice")
        if xml:
            return f"{OPEN}\n<function" + (f"={name}>\n" if name else "")
        return f'{OPEN}\n{{"name":' + (f' {json.dumps(name)}, "arguments":' if name else "")


class TextBody(_Body):
    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: int | None = None

    def job(self, engine: Engine, policy: Policy, defaults: Mapping[str, Any]) -> Job:
        options = self._options({"max_tokens": 16, **defaults}) | {
            "raw": True,
            "thinking": None,
            "logprobs": self.logprobs,
        }
        (settings, rendering), given = parse_options(options, engine.defaults.sampling), as_prompts(self.prompt)
        if not 0 < len(given) * (self.n or 1) <= MOST_CHOICES:
            raise Problem(400, f"prompts times n must be from 1 to {MOST_CHOICES}", param="prompt")
        for prompt in given:
            _check_length(prompt, engine)
        prompts = [dataclasses.replace(own, verbatim=True) for own in engine.reader.prepare_each(given, rendering)]
        return self._job(engine, prompts, settings)


def _function_name(tool: Any) -> str | None:
    function = tool.get("function")
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def _check_length(prompt: Sequence[Any], engine: Engine) -> None:
    """Refuse what is far too long, without tokenising more of it than that takes."""
    context, count = engine.network.config.context_length, len(prompt)
    if isinstance(prompt, str) and 2 * context < count <= _LONGEST_TOKEN * context:
        encode = engine.reader.require_vocabulary().encode
        counts = itertools.accumulate(len(encode(prompt[i : i + _SLICE])) for i in range(0, count, _SLICE))
        count = next((own for own in counts if own > 2 * context), 0)
    if count > 2 * context:
        raise Problem(
            400, f"the prompt is far longer than the model's context of {context:,} tokens", "context_length_exceeded"
        )


def _text_in(value: Any) -> str:
    if isinstance(value, Mapping):
        value = list(value.values())
    return "".join(map(_text_in, value)) if isinstance(value, list) else value if isinstance(value, str) else ""
