"""One reply, built up token by token."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from zoo.errors import InputError
from zoo.inputs.prompts import Prepared
from zoo.inputs.vocabulary import Vocabulary
from zoo.replies.held_calls import HeldFunction
from zoo.replies.reply import FinishReason, Piece, Reply, ToolCall
from zoo.replies.text import Detokenizer, StopScanner, ThinkingSplitter, TokenTracer, opens_thinking
from zoo.replies.tools import CallScanner, ThinkingCallScanner, unfinished_call
from zoo.sampling.sample import SampledToken
from zoo.sampling.settings import SamplingParams


class ReplyWriter:
    """Turns sampled tokens into pieces and a final reply. Without a vocabulary, a reply has tokens and no text."""

    def __init__(
        self,
        prompt: Prepared,
        settings: SamplingParams,
        limit: int,
        eos_ids: Collection[int],
        vocabulary: Vocabulary | None,
        held_functions: Mapping[str, HeldFunction] | None = None,
    ) -> None:
        if (settings.stop or settings.echo) and vocabulary is None:
            raise InputError("stop strings and echo need a tokenizer, and this model has no tokenizer.json")
        self.tokens: list[int] = []
        self.cached = self.drafted = self.accepted = 0
        self._prompt_ids, self._media = prompt.ids, prompt.media
        self._prompt_scores: list[SampledToken] = []  # of its tokens from the second on
        self._echo = vocabulary.decode(prompt.ids, skip_special_tokens=False) if settings.echo and vocabulary else ""
        self._settings = settings
        self._max_tokens = limit
        self._eos_ids = eos_ids
        self._detokenizer = Detokenizer(vocabulary) if vocabulary else None
        self._splitter: ThinkingSplitter | None = None
        if not prompt.verbatim:
            thinking = bool(vocabulary and opens_thinking(prompt.ids, vocabulary))
            self._splitter = ThinkingSplitter(thinking, bool(prompt.continued))
        self._stop_scanner = StopScanner(() if settings.tool_choice.required else settings.stop)  # It has no answer.
        self._call_scanner = CallScanner(prompt.tools, held_functions) if prompt.tools else None
        self._thinking_scanner = ThinkingCallScanner(prompt.tools) if prompt.tools and held_functions is None else None
        self._opening = unfinished_call(prompt.continued) if prompt.tools else ""
        self._one_call = bool(prompt.tools) and settings.tool_choice.single
        self._tracer = TokenTracer()
        self._reasoning_tokens = 0
        self._text = self._reasoning = ""
        self._calls: list[ToolCall] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - len(self.tokens)

    @property
    def end_tokens(self) -> Collection[int]:
        return (*self._settings.stop_token_ids, *(() if self._settings.ignore_eos else self._eos_ids))

    @property
    def ends_by_token_alone(self) -> bool:
        """Whether only `end_tokens` and the limit can end the reply, and nothing in its text."""
        return not (self._settings.stop or self._one_call)

    @property
    def first_unscored(self) -> int | None:
        """The first token of the prompt whose successor still needs its log-probability. None if none does."""
        is_wanted = self._settings.prompt_logprobs is not None and len(self._prompt_scores) < len(self._prompt_ids) - 1
        return len(self._prompt_scores) if is_wanted else None

    def score_prompt(self, start: int, scores: Sequence[SampledToken]) -> None:
        """Takes the scores of the tokens that follow the prompt's, from its token `start` on."""
        count = self._settings.prompt_logprobs
        self._prompt_scores[start : start + len(scores)] = [score._replace(top=score.top[:count]) for score in scores]

    def add(self, sampled: SampledToken) -> Piece:
        is_first = not self.tokens
        piece, reason = self._read(sampled) if self._max_tokens else (Piece(), "length")
        if is_first:
            piece = dataclasses.replace(piece, text=self._echo + piece.text, **self._about_the_prompt())
        self._text += piece.text
        self._reasoning += piece.reasoning
        self._calls += piece.tool_calls
        if reason is None:
            return piece
        is_stop_token = bool(self.tokens) and sampled.token in self._settings.stop_token_ids
        reply = Reply(
            self._text, self._reasoning, self.tokens, reason, len(self._prompt_ids), self._calls,
            self._logprobs or None, self._top_logprobs or None, self.cached, self.drafted, self.accepted,
            **self._about_the_prompt(), reasoning_tokens=self._reasoning_tokens,
            stop_reason=self._stop_scanner.found or (sampled.token if is_stop_token else None),
        )  # fmt: skip
        if self._media:
            object.__setattr__(reply, "_media", self._media)
        return dataclasses.replace(piece, reply=reply)

    def _about_the_prompt(self) -> dict[str, Any]:
        if self._settings.prompt_logprobs is None:
            return {"prompt_token_ids": self._prompt_ids}
        return {
            "prompt_token_ids": self._prompt_ids,
            "prompt_logprobs": [None, *(score.logprob for score in self._prompt_scores)],
            "prompt_top_logprobs": [None, *(dict(score.top) for score in self._prompt_scores)],
        }

    def _read(self, sampled: SampledToken) -> tuple[Piece, FinishReason | None]:
        """Returns what a token adds, and why the reply ends with it, if it does."""
        self.tokens.append(sampled.token)
        ended = sampled.token in self.end_tokens
        last = ended or not self.tokens_left
        shown = [] if ended or sampled.token in self._eos_ids else [sampled.token]
        decoded = self._detokenizer.add(shown, last) if self._detokenizer else ""
        reasoning, text = self._split(self._opening + decoded, last)
        self._opening = ""
        if len(self.tokens) > self._settings.min_tokens:
            text = self._stop_scanner.add(text, last)
        calls: list[ToolCall] = []
        stopped = ended or self._stop_scanner.stopped
        if self._thinking_scanner and self._splitter:
            closed = self._splitter.answering
            reasoning, calls = self._thinking_scanner.add(reasoning, last or closed, closed or not ended)
            if closed:
                self._thinking_scanner = None
        partial_call = None
        if self._call_scanner and not calls:
            text, calls = self._call_scanner.add(text, last or stopped, not stopped)
            partial_call = self._call_scanner.partial_call()
        if self._one_call and calls:
            calls, partial_call, stopped = calls[:1], None, True
        piece = Piece(text, reasoning, None, tuple(calls), sampled.token, partial_call=partial_call)
        if self._settings.logprobs is not None:
            piece = self._with_logprobs(piece, sampled, decoded)
        if not stopped:
            return piece, "length" if last else None
        return piece, "tool_calls" if self._calls or calls else "stop"

    def _split(self, decoded: str, last: bool) -> tuple[str, str]:
        if self._splitter is None:
            return "", decoded
        was_thinking = self._splitter.thinking
        reasoning, text = self._splitter.add(decoded, last)
        self._reasoning_tokens += was_thinking or self._splitter.thinking
        return reasoning, text

    def _with_logprobs(self, piece: Piece, sampled: SampledToken, decoded: str) -> Piece:
        self._logprobs.append(sampled.logprob)
        self._top_logprobs.append(dict(sampled.top[: self._settings.logprobs]))
        self._tracer.add(decoded, is_shown=sampled.token not in (*self._eos_ids, *self.end_tokens))
        self._tracer.take(piece.reasoning)
        positions = self._tracer.take(piece.text, self._stop_scanner.withheld)
        return dataclasses.replace(
            piece, logprob=sampled.logprob, top_logprobs=self._top_logprobs[-1], text_positions=positions
        )
