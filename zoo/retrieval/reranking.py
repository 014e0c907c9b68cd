"""Reranking: the prompt for a query and a document, and the probability that they match."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from zoo.cache.handle import Cache
from zoo.errors import CheckpointError, InputError
from zoo.inputs.prompts import Prepared, PromptReader
from zoo.inputs.rows import Row
from zoo.memory.room import Room
from zoo.models.config import Config
from zoo.models.config.family import family_of
from zoo.models.network import Network
from zoo.models.positions import common_length
from zoo.retrieval.embedding import WEB_SEARCH
from zoo.retrieval.encoding import Encoder, Turn, choose_pipeline
from zoo.retrieval.heads import CachedPrefix, HeadRunner, PrefixedHeadRunner
from zoo.retrieval.items import Item, naming, read_instruction
from zoo.tasks.features import read_batch_tokens
from zoo.tasks.forward import Output
from zoo.tasks.last_token import ChosenTokens

_SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
_TEXT_OPENING = f"<|im_start|>system\n{_SYSTEM}<|im_end|>\n<|im_start|>user\n"
_TEXT_ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_VISION_INSTRUCTION = "Given a search query, retrieve relevant candidates that answer the query."
_TEXT_LENGTH, _VISION_LENGTH = 8192, 10240
_VISION_ENDING_TOKENS = 5


class RerankingPrompts:
    """One query's prompts, as the checkpoint's sentence-transformers files say, or else as Qwen's recipes do."""

    def __init__(
        self, reader: PromptReader, config: Config, query: Any, instruction: Any, max_length: Any, recipe: Any
    ) -> None:
        self._pipeline = pipeline = choose_pipeline(reader, recipe)
        if pipeline and pipeline.pooling:
            raise InputError('this checkpoint is an embedding model; use embed, or recipe="qwen"')
        usual_length = _VISION_LENGTH if family_of(config.model_type).vision else _TEXT_LENGTH
        self._encoder = Encoder(reader, config, pipeline, max_length, usual_length)
        self._instruction = read_instruction(instruction)
        if pipeline and instruction is None:
            self._instruction = pipeline.default_prompt
        self.documents_read = self.tokens_read = 0
        self.chosen = self._score_tokens(config)
        with naming("the query"):
            self._query = _read_item(query)
            is_qwen_vision = not pipeline and self._encoder.has_processor
            self._query_parts = self._query.as_qwen_reads_it(reader.pictures) if is_qwen_vision else self._query.parts
        if pipeline and pipeline.template_options is not None:
            self._encoder.require_roles(*["system"] * bool(self._instruction), "query", "document")

    def prefix(self) -> Row:
        """Returns what the prompts begin with. It decodes the query's pictures, for all of them."""
        with naming("the query"):
            first = self._prepare("0")
            media = (part for part in self._query_parts if not isinstance(part, str))
            self._encoder.shared_pictures = dict(zip(map(id, media), first.pictures, strict=True))
            row, other = (self._encoder.reader.row(prepared) for prepared in (first, self._prepare("A")))
        # The last common token is left out, since it may merge with the beginning of a document.
        return Row(row.ids[: max(0, common_length(row.ids.numpy(), other.ids.numpy()) - 1)], row.media)

    def rows(self, documents: Iterable[Any]) -> Iterator[Row]:
        for document in documents:
            with naming(f"document {self.documents_read}"):
                row = self._encoder.reader.row(self._prepare(document))
            self.documents_read += 1
            self.tokens_read += len(row.ids)
            yield row

    def _prepare(self, value: Any) -> Prepared:
        document, encoder, instruction = _read_item(value), self._encoder, self._instruction
        if self._pipeline and self._pipeline.template_options is not None:
            turns: list[Turn] = [("system", [instruction])] if instruction else []
            prepared = encoder.chat([*turns, ("query", self._query_parts), ("document", document.parts)])
        elif self._pipeline:
            texts = (instruction or "") + self._query.require_text(), document.require_text()
            prepared = Prepared(encoder.pair(*map(encoder.reader.as_text, texts)))
        elif encoder.has_processor:
            content = [f"<Instruct>: {instruction or _VISION_INSTRUCTION}<Query>:", *self._query_parts, "\n<Document>:"]
            content += document.as_qwen_reads_it(encoder.reader.pictures)
            prepared = encoder.chat_keeping_controls([("system", [_SYSTEM]), ("user", content)], _VISION_ENDING_TOKENS)
        else:
            prepared = Prepared(self._text_ids(document))
        return encoder.reader.checked(prepared)

    def _text_ids(self, document: Item) -> list[int]:
        encoder = self._encoder
        task = WEB_SEARCH if self._instruction is None else self._instruction
        middle = f"<Instruct>: {task}\n<Query>: {self._query.require_text()}\n<Document>: {document.require_text()}"
        opening, ending = map(encoder.vocabulary.encode, (_TEXT_OPENING, _TEXT_ENDING))
        return opening + encoder.text(encoder.reader.as_text(middle), len(opening) + len(ending)) + ending

    def _score_tokens(self, config: Config) -> ChosenTokens | None:
        """Returns the token for a match and perhaps the one against it, or None if a classifier gives the score."""
        if config.classifier:
            if (count := len(config.classifier.labels)) > 2:
                raise InputError(f"rerank needs a classifier of one or two labels, and this has {count}; use classify")
            return None
        answers = map(self._encoder.vocabulary.id_of, ("yes", "no"))
        tokens = self._pipeline.score_tokens if self._pipeline else [token for token in answers if token is not None]
        if self._pipeline and not tokens:
            raise CheckpointError(
                "modules.json has no LogitScore, and the checkpoint is no classifier; is it complete?"
            )
        if not self._pipeline and len(tokens) < 2:
            raise InputError('rerank compares the tokens "yes" and "no", which this model\'s tokenizer lacks')
        if max(tokens) >= config.vocab_size:
            raise CheckpointError(f"the score needs token {max(tokens)}, and the model has {config.vocab_size:,}")
        return ChosenTokens(tuple(tokens))


def _read_item(value: Any) -> Item:
    item = Item.read(value)
    if item.instruction is not None:
        raise InputError("an instruction holds for the query and all documents; give it as instruction=")
    return item


def rerank(
    call: Callable[..., Output], network: Network, room: Room, cache: Cache,
    prompts: RerankingPrompts, documents: Iterable[Any], batch_tokens: Any,
) -> Tensor:  # fmt: skip
    """Returns fp32 [documents], from 0 to 1. `cache` is an empty one, for what their prompts begin with."""
    if prompts.chosen:
        network.require_head()
    prefix = prompts.prefix()
    tokens = read_batch_tokens(batch_tokens, network, room, 0)
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in network.parameters()):
        runner = HeadRunner(call, network, ["final"], "last", tokens, room, True, chosen=prompts.chosen)
    else:
        runner = PrefixedHeadRunner(
            call, network, ["final"], "last", tokens, room, len(prefix.ids),
            chosen=prompts.chosen, prefix=CachedPrefix(prefix, cache),
        )  # fmt: skip
    logits = runner.gather(prompts.rows(documents))["final"]
    if logits.shape[1] == 1:
        return logits[:, 0].sigmoid()
    match, mismatch = logits.unbind(1) if prompts.chosen else logits.flip(1).unbind(1)  # A classifier's 1 is a match.
    return (match - mismatch).sigmoid()
