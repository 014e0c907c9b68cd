"""One reply, built up token by token."""

import dataclasses
from collections.abc import Collection

from zoo.errors import InputError
from zoo.inputs.prompts import Prepared
from zoo.inputs.vocabulary import Vocabulary
from zoo.replies.reply import FinishReason, Piece, Reply, ToolCall
from zoo.replies.text import Detokenizer, StopScanner, ThinkingSplitter, opens_thinking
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
    ) -> None:
        if settings.stop and vocabulary is None:
            raise InputError("stop strings need a tokenizer, and this model has no tokenizer.json")
        self.tokens: list[int] = []
        self.cached = self.drafted = self.accepted = 0
        self._prompt_tokens = len(prompt.ids)
        self._settings = settings
        self._max_tokens = limit
        self._eos_ids = eos_ids
        self._detokenizer = Detokenizer(vocabulary) if vocabulary else None
        self._splitter: ThinkingSplitter | None = None
        if not prompt.verbatim:
            thinking = bool(vocabulary and opens_thinking(prompt.ids, vocabulary))
            self._splitter = ThinkingSplitter(thinking, bool(prompt.continued))
        self._stop_scanner = StopScanner(settings.stop)
        self._call_scanner = CallScanner(prompt.tools) if prompt.tools else None
        self._thinking_scanner = ThinkingCallScanner(prompt.tools) if prompt.tools else None
        self._opening = prompt.opening or (unfinished_call(prompt.continued) if prompt.tools else "")
        self._one_call = prompt.one_call
        self._text = self._reasoning = ""
        self._calls: list[ToolCall] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - len(self.tokens)

    @property
    def end_tokens(self) -> Collection[int]:
        return () if self._settings.ignore_eos else self._eos_ids

    @property
    def ends_by_token_alone(self) -> bool:
        """Whether only `end_tokens` and the limit can end the reply, and nothing in its text."""
        return not (self._settings.stop or self._one_call)

    def add(self, sampled: SampledToken) -> Piece:
        self.tokens.append(sampled.token)
        eos = sampled.token in self._eos_ids
        ended = sampled.token in self.end_tokens
        last = ended or not self.tokens_left
        decoded = self._detokenizer.add([] if eos else [sampled.token], last) if self._detokenizer else ""
        decoded, self._opening = self._opening + decoded, ""
        reasoning, text = self._splitter.add(decoded, last) if self._splitter else ("", decoded)
        text = self._stop_scanner.add(text, last)
        calls: list[ToolCall] = []
        stopped = ended or self._stop_scanner.stopped
        if self._thinking_scanner and self._splitter:
            closed = self._splitter.answering
            reasoning, calls = self._thinking_scanner.add(reasoning, last or closed, closed or not ended)
            if closed:
                self._thinking_scanner = None
        if self._call_scanner and not calls:
            text, calls = self._call_scanner.add(text, last or stopped, not stopped)
        if self._one_call and calls:
            calls = calls[:1]
            stopped = True
        self._text += text
        self._reasoning += reasoning
        self._calls += calls
        piece = Piece(text, reasoning, None, tuple(calls), sampled.token)
        if self._settings.logprobs is not None:
            self._logprobs.append(sampled.logprob)
            self._top_logprobs.append(dict(sampled.top[: self._settings.logprobs]))
            piece = dataclasses.replace(piece, logprob=sampled.logprob, top_logprobs=self._top_logprobs[-1])
        if not (last or stopped):
            return piece
        reason: FinishReason = "length" if not stopped else "tool_calls" if self._calls else "stop"
        reply = Reply(
            self._text, self._reasoning, self.tokens, reason, self._prompt_tokens, self._calls,
            self._logprobs or None, self._top_logprobs or None, self.cached, self.drafted, self.accepted,
        )  # fmt: skip
        return dataclasses.replace(piece, reply=reply)
