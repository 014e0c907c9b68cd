"""One reply, built up token by token."""

from collections.abc import Collection, Sequence

from zoo.errors import InputError
from zoo.generation.options import Sampling
from zoo.generation.reply import Piece, Reply
from zoo.generation.text import Detokenizer, StopScanner, ThinkingSplitter, opens_thinking
from zoo.inputs.vocabulary import Vocabulary


class ReplyWriter:
    """Without a vocabulary, a reply has tokens and no text."""

    def __init__(
        self,
        prompt: Sequence[int],
        settings: Sampling,
        limit: int,
        eos_ids: Collection[int],
        vocabulary: Vocabulary | None,
    ) -> None:
        if settings.stop and vocabulary is None:
            raise InputError("stop strings need a tokenizer, and this model has no tokenizer.json")
        self.tokens: list[int] = []
        self._prompt_tokens, self._limit, self._eos_ids, self._ignore_eos = (
            len(prompt),
            limit,
            eos_ids,
            settings.ignore_eos,
        )
        self._detokenizer = Detokenizer(vocabulary) if vocabulary else None
        self._splitter = ThinkingSplitter(vocabulary is not None and opens_thinking(prompt, vocabulary))
        self._scanner = StopScanner(settings.stop)
        self._text = self._reasoning = ""

    def add(self, token: int) -> Piece:
        self.tokens.append(token)
        eos = token in self._eos_ids
        ended = eos and not self._ignore_eos
        last = ended or len(self.tokens) >= self._limit
        decoded = self._detokenizer.add([] if eos else [token], last) if self._detokenizer else ""
        reasoning, answer = self._splitter.add(decoded, last)
        text = self._scanner.add(answer, last)
        self._text += text
        self._reasoning += reasoning
        stopped = ended or self._scanner.stopped
        if not (last or stopped):
            return Piece(text, reasoning)
        reply = Reply(self._text, self._reasoning, self.tokens, "stop" if stopped else "length", self._prompt_tokens)
        return Piece(text, reasoning, reply)
