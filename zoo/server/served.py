"""The one request that every protocol translates to, and its way to a job."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from zoo.engine.job import Job
from zoo.errors import PromptTooLongError
from zoo.inputs.messages import normalise
from zoo.inputs.pictures import MediaLimits
from zoo.inputs.prompts import Prepared, PromptReader
from zoo.inputs.rendering import TemplateOptions
from zoo.model import Model
from zoo.sampling.options import parse_options
from zoo.sampling.settings import SamplingParams
from zoo.server.errors import ApiError
from zoo.server.past_calls import with_readable_calls
from zoo.server.policy import Policy

MAX_CHOICES = 32
_MAX_STOPS, _LONGEST_STOP = 16, 200
_LONGEST_TOKEN = 64  # Characters that a prompt may have for each token of the context, before it is even tokenised.
_CHUNK_CHARACTERS = 1 << 17


@dataclass(frozen=True)
class GenerationRequest:
    model: str | None
    options: Mapping[str, Any]  # of `generate`; they replace the server's defaults unless they are None
    messages: Sequence[Mapping[str, Any]] | None = None
    prompts: Sequence[str | Sequence[int]] = ()  # to continue as they are, if there are no messages
    n: int = 1
    fallbacks: Mapping[str, Any] = field(default_factory=dict)  # options that the server's defaults replace
    prefers_thinking: bool | None = None  # Unlike the option, this is no error with a model that cannot think.


@dataclass(frozen=True)
class Work:
    """A request that has been checked and tokenised. It can be sent to other ranks."""

    prompts: Sequence[Prepared]
    settings: SamplingParams
    per_prompt: int
    model_name: str

    def job(self, model: Model) -> Job:
        return model._admission.job(model._driver.engine, self.prompts, self.settings, self.per_prompt)


def _always_wanted() -> None:
    pass


@dataclass(frozen=True)
class Served:
    """A model with its names, its defaults and the limits on what may be asked of it."""

    model: Model
    name: str
    policy: Policy
    defaults: Mapping[str, Any]
    adapters: Mapping[str, int] = field(default_factory=dict)
    require_wanted: Callable[[], None] = _always_wanted  # raises once the client has left

    def resolve(self, name: str | None) -> tuple[str, int]:
        """Returns the name to answer with, and the adapter's number. Among adapters, a wrong name must not pass."""
        if name in self.adapters:
            return str(name), self.adapters[str(name)]
        if self.adapters and name not in (None, self.name):
            names = ", ".join([self.name, *self.adapters])
            raise ApiError(404, f"there is no model {name!r:.60}; this server has {names}", "model_not_found", "model")
        return self.name, 0

    def reader(self) -> PromptReader:
        """Returns a reader that keeps to the server's limits on media."""
        return limited_reader(self.model, dataclasses.replace(self.policy.media, require_wanted=self.require_wanted))

    def prepare(self, request: GenerationRequest) -> Work:
        if not 0 < (len(request.prompts) if request.messages is None else 1) * request.n <= MAX_CHOICES:
            raise ApiError(400, f"prompts times n must be from 1 to {MAX_CHOICES}", param="prompt")
        name, adapter = self.resolve(request.model)
        settings, rendering = self._parse_options(request)
        prompts = self._read_prompts(request, rendering)
        settings = dataclasses.replace(self._capped(settings, len(prompts) * request.n), adapter=adapter)
        return Work(prompts, settings, request.n, name)

    def token_ids(self, request: GenerationRequest) -> list[int]:
        """Returns the ids of a conversation, also of one that is too long for the model."""
        self.resolve(request.model)
        rendering, reader = self._parse_options(request)[1], self.reader()
        normalised, media = normalise(request.messages or ())
        self.policy.check_media(media)
        self.policy.check_text_to_tokenize(_text_in([normalised, rendering.tools, rendering.variables]))
        return reader.prepare_chat(self._messages(request, rendering), rendering).ids

    def _parse_options(self, request: GenerationRequest) -> tuple[SamplingParams, TemplateOptions]:
        options = {**request.fallbacks, **self.defaults}
        default_thinking = options.pop("thinking", None)
        options |= {name: value for name, value in request.options.items() if value is not None}
        settings, rendering = parse_options(options, self.model._admission.defaults.sampling)
        if len(settings.stop) > _MAX_STOPS or any(len(stop) > _LONGEST_STOP for stop in settings.stop):
            message = f"stop takes up to {_MAX_STOPS} strings of up to {_LONGEST_STOP} characters"
            raise ApiError(400, message, param="stop")
        if request.prefers_thinking is not None:
            default_thinking = request.prefers_thinking and self.model._reader.template_for(rendering).can_think
        if default_thinking is not None and request.messages is not None:
            rendering = dataclasses.replace(rendering, default_thinking=default_thinking)
        return settings, rendering

    def _read_prompts(self, request: GenerationRequest, rendering: TemplateOptions) -> list[Prepared]:
        reader = self.reader()
        if request.messages is None:
            for prompt in request.prompts:
                self._refuse_if_far_too_long(prompt)
            raw = reader.prepare_each(request.prompts, dataclasses.replace(rendering, raw=True))
            return [dataclasses.replace(prompt, verbatim=True) for prompt in raw]
        normalised, media = normalise(request.messages)
        self.policy.check_media(media)
        self._refuse_if_far_too_long(_text_in([normalised, rendering.tools, rendering.variables]))
        return [reader.prepare(self._messages(request, rendering), rendering)]

    def _messages(self, request: GenerationRequest, rendering: TemplateOptions) -> list[Mapping[str, Any]]:
        template = self.model._reader.template_for(rendering)
        return with_readable_calls(request.messages or (), needs_mappings=template.writes_xml_calls)

    def _capped(self, settings: SamplingParams, choices: int) -> SamplingParams:
        """Cuts the replies to their share of the tokens that one request may have."""
        if self.policy.max_request_tokens is None:
            return settings
        share = max(1, self.policy.max_request_tokens // choices)
        wanted = settings.max_tokens
        if wanted is None:
            wanted = max(self.model._admission.defaults.longest_reply, settings.min_tokens)
        if wanted <= share:
            return settings
        return dataclasses.replace(settings, max_tokens=share, min_tokens=min(settings.min_tokens, share))

    def _refuse_if_far_too_long(self, prompt: Sequence[Any]) -> None:
        """It tokenises no more of the prompt than that takes."""
        context, count = self.model.config.context_length, len(prompt)
        if isinstance(prompt, str) and 2 * context < count <= _LONGEST_TOKEN * context:
            encode = self.model._reader.require_vocabulary().encode
            chunks = (prompt[start : start + _CHUNK_CHARACTERS] for start in range(0, count, _CHUNK_CHARACTERS))
            counts = itertools.accumulate(len(encode(chunk)) for chunk in chunks)
            count = next((total for total in counts if total > 2 * context), 0)
        if count > 2 * context:
            raise PromptTooLongError(f"it is far longer than the model's context of {context:,} tokens")


def limited_reader(model: Model, limits: MediaLimits) -> PromptReader:
    reader = copy.copy(model._reader)
    reader.media_limits = limits
    return reader


def _text_in(value: Any) -> str:
    if isinstance(value, Mapping):
        value = list(value.values())
    return "".join(map(_text_in, value)) if isinstance(value, list) else value if isinstance(value, str) else ""
