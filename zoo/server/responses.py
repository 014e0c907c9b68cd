"""Pieces and replies in OpenAI's shapes."""

import json
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from zoo.inputs.vocabulary import Vocabulary
from zoo.replies.reply import Piece, Reply, ToolCall

_MIN_LOGPROB = -9999.0  # JSON has no infinity.


class CompletionResponse:
    """Builds the response to /v1/completions, whole or in chunks."""

    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, vocabulary: Vocabulary, per_prompt: int) -> None:
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._vocabulary, self._per_prompt = vocabulary, per_prompt
        self._replies: dict[int, Reply] = {}
        self._counts = Counter[int]()  # by choice: its characters, or its calls, so far

    def chunk(self, index: int, piece: Piece) -> dict[str, Any] | None:
        """Returns the streamed chunk for a piece, or None if the piece adds nothing."""
        if piece.reply:
            self._replies[index] = piece.reply
        elif not (piece.text or piece.reasoning or piece.tool_calls or piece.logprob is not None):
            return None
        logprobs = None
        if piece.logprob is not None:
            logprobs = self._logprobs(index, [piece.token], [piece.logprob], [piece.top_logprobs or {}])
        choice = {"index": index, "logprobs": logprobs, "finish_reason": piece.reply and piece.reply.finish_reason}
        return {**self._head, "object": self.chunk_kind, "choices": [choice | self._delta(index, piece)]}

    def usage_chunk(self) -> dict[str, Any]:
        return {**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()}

    def whole(self, replies: Mapping[int, Reply]) -> dict[str, Any]:
        self._replies = dict(replies)
        choices = []
        for index, reply in sorted(replies.items()):
            logprobs = reply.logprobs and self._logprobs(index, reply.tokens, reply.logprobs, reply.top_logprobs or [])
            choice = {"index": index, "logprobs": logprobs, "finish_reason": reply.finish_reason}
            choices.append(choice | self._body(reply))
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def _usage(self) -> dict[str, Any]:
        replies = self._replies.values()
        first_of_prompts = [reply for index, reply in self._replies.items() if not index % self._per_prompt]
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
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }

    def _text(self, token: int) -> str:
        return self._vocabulary.decode([token], skip_special_tokens=False)

    def _body(self, reply: Reply) -> dict[str, Any]:
        return {"text": reply.text}

    def _delta(self, index: int, piece: Piece) -> dict[str, Any]:
        return {"text": piece.text}

    def _logprobs(
        self, index: int, tokens: Sequence[int], logprobs: Sequence[float], tops: Sequence[Mapping[int, float]]
    ) -> dict[str, Any]:
        texts = list(map(self._text, tokens))
        offsets = []
        for text in texts:
            offsets.append(self._counts[index])
            self._counts[index] += len(text)
        chosen = [max(_MIN_LOGPROB, logprob) for logprob in logprobs]
        likeliest = [{self._text(token): max(_MIN_LOGPROB, top[token]) for token in top} for top in tops]
        return {"tokens": texts, "token_logprobs": chosen, "top_logprobs": likeliest, "text_offset": offsets}


class ChatResponse(CompletionResponse):
    """Builds the response to /v1/chat/completions. Clients look for the thinking under one of two names."""

    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _body(self, reply: Reply) -> dict[str, Any]:
        message = {"role": "assistant", "content": None if reply.tool_calls and not reply.text else reply.text}
        calls = {"tool_calls": list(map(_call, reply.tool_calls))} if reply.tool_calls else {}
        return {"message": {**message, **_thinking(reply.reasoning), **calls}}

    def _delta(self, index: int, piece: Piece) -> dict[str, Any]:
        delta: dict[str, Any] = {} if index in self._counts else {"role": "assistant", "content": ""}
        if piece.text:
            delta["content"] = piece.text
        if piece.tool_calls:
            numbered = enumerate(piece.tool_calls, self._counts[index])
            delta["tool_calls"] = [{"index": number, **_call(call)} for number, call in numbered]
        self._counts[index] += len(piece.tool_calls)
        return {"delta": delta | _thinking(piece.reasoning)}

    def _logprobs(
        self, index: int, tokens: Sequence[int], logprobs: Sequence[float], tops: Sequence[Mapping[int, float]]
    ) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            byte_values = None if (token_bytes := self._vocabulary.bytes_of(token)) is None else list(token_bytes)
            return {"token": self._text(token), "logprob": max(_MIN_LOGPROB, logprob), "bytes": byte_values}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*item) for item in top.items()]}
            for token, logprob, top in zip(tokens, logprobs, tops, strict=True)
        ]
        return {"content": content}


def _thinking(text: str) -> dict[str, str]:
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}
