"""OpenAI's /v1/completions."""

from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from zoo.inputs.prompt_forms import as_prompts
from zoo.replies.as_json import finite
from zoo.server.events import Event, Scored
from zoo.server.protocols.base import Integer, Json
from zoo.server.protocols.choices import NEUTRAL, ChoicesBody, ChoicesResponse
from zoo.server.protocols.logprobs import prompt_scores
from zoo.server.served import GenerationRequest, Served, Work


class CompletionBody(ChoicesBody):
    neutral: ClassVar = {**NEUTRAL, "add_special_tokens": True}

    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: Integer | None = None
    echo: bool | None = None

    def request(self) -> GenerationRequest:
        options = self.options() | {"logprobs": self.logprobs, "echo": self.echo}
        if self.echo and self.logprobs is not None:
            options["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        prompts = as_prompts(self.prompt)
        return GenerationRequest(self.model, options, prompts=prompts, n=self.n or 1, fallbacks={"max_tokens": 16})

    def response(self, served: Served, work: Work) -> "CompletionResponse":
        return CompletionResponse(self, served, work)


class CompletionResponse(ChoicesResponse):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"
    has_prompt_in_choices = True

    def __init__(self, body: CompletionBody, served: Served, work: Work) -> None:
        super().__init__(body, served, work)
        self._has_logprobs, self._echoes = body.logprobs is not None, bool(body.echo)
        self._characters = Counter[int]()  # of each choice so far

    def _content(self, events: Sequence[Event], is_first: bool, is_streamed: bool) -> Json:
        text = "".join(event.piece.text for event in events)
        return {"text": text, "logprobs": self._logprobs(events, is_first) if self._has_logprobs else None}

    def _logprobs(self, events: Sequence[Event], is_first: bool) -> Json:
        choice, first = events[0].choice, events[0].piece
        pieces = (event.piece for event in events)
        scores = [Scored(x.token, x.logprob, x.top_logprobs or {}) for x in pieces if x.logprob is not None]
        unscored: Sequence[int] = ()  # Nothing comes before the prompt's first token.
        if is_first and self._echoes:
            unscored, scores = first.prompt_token_ids[:1], prompt_scores(first) + scores
        tokens, offsets = [*unscored, *(scored.token for scored in scores)], []
        for token in tokens:
            offsets.append(self._characters[choice])
            self._characters[choice] += self._tokens.characters(token)
        nothing = [None] * len(unscored)
        return {
            "tokens": list(map(self._tokens.text, tokens)),
            "token_logprobs": [*nothing, *(finite(scored.logprob) for scored in scores)],
            "top_logprobs": [*nothing, *map(self._tokens.by_text, scores)],
            "text_offset": offsets,
        }
