"""OpenAI's /v1/embeddings, and /v1/rerank as Jina and Cohere have it.

The model takes a few inputs at a time, so that other requests get their turns, and one whose client has left stops.
"""

import base64
import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from zoo.inputs.pictures import MediaLimits
from zoo.inputs.prompts import Prepared
from zoo.lora.routing import for_all_tokens, routed
from zoo.model import Model
from zoo.retrieval.embedding import EmbeddingOptions, EmbeddingPrompts, make_embedder
from zoo.retrieval.items import Item, naming
from zoo.retrieval.reranking import RerankingPrompts, rerank
from zoo.server.errors import ApiError
from zoo.server.protocols.base import Integer, Json, QueryBody, RunTask, new_id
from zoo.server.served import Served, limited_reader
from zoo.tasks.features import read_batch_tokens

MAX_INPUTS = 2048
_DOCUMENTS_AT_A_TIME = 16

_Input = str | dict[str, Any]


def _check_media(served: Served, inputs: Sequence[Any], noun: str) -> None:
    media = []
    for index, value in enumerate(inputs):
        with naming(f"{noun} {index}"):
            media += [] if isinstance(value, list) else Item.read(value).media
    served.policy.check_media(media)


class EmbeddingsBody(QueryBody):
    runs_the_model = True

    input: _Input | list[_Input] | list[int] | list[list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Integer | None = None
    instruction: str | None = None
    prompt_name: str | None = None
    truncate_prompt_tokens: Integer | None = None  # vLLM's name for `max_length`

    def answer(self, served: Served, run: RunTask) -> Json:
        name, adapter = served.resolve(self.model)
        is_listed = isinstance(self.input, list) and not (self.input and isinstance(self.input[0], int))
        inputs: Any = self.input if is_listed else [self.input]
        if not 0 < len(inputs) <= MAX_INPUTS:
            raise ApiError(400, f"input takes from 1 to {MAX_INPUTS:,} items, and has {len(inputs):,}", param="input")
        _check_media(served, inputs, "input")
        max_length = None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        options = EmbeddingOptions(self.instruction, self.dimensions, max_length, self.prompt_name)
        vectors: list[NDArray[np.float32]] = []
        tokens = 0
        for prompts in _in_passes(served, options, inputs):
            vectors.extend(run(functools.partial(_embed, options, adapter, prompts)))
            tokens += sum(len(prompt.ids) for prompt in prompts)
        data = [{"object": "embedding", "index": i, "embedding": self._encoded(x)} for i, x in enumerate(vectors)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": name, "data": data, "usage": usage}

    def _encoded(self, vector: NDArray[np.float32]) -> Any:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


def _in_passes(served: Served, options: EmbeddingOptions, inputs: Sequence[Any]) -> Iterator[list[Prepared]]:
    """Token ids are embedded as they are, with no prompt and no end token."""
    reader, model = served.reader(), served.model
    prompts = EmbeddingPrompts(reader, model.config, options)
    tokens_in_a_pass = read_batch_tokens(None, model.network, model._runtime.room, 1)
    batch: list[Prepared] = []
    for index, value in enumerate(inputs):
        with naming(f"input {index}"):
            is_ids = isinstance(value, list)
            batch.append(reader.checked(Prepared(reader.checked_ids(value))) if is_ids else prompts.prepare(value))
        if index == len(inputs) - 1 or sum(len(prompt.ids) for prompt in batch) >= tokens_in_a_pass:
            yield batch
            batch = []


@torch.no_grad()
def _embed(options: EmbeddingOptions, adapter: int, batch: Sequence[Prepared], model: Model) -> NDArray[np.float32]:
    prompts = EmbeddingPrompts(model._reader, model.config, options)
    embedder = make_embedder(model, model.network, model._runtime.room, prompts, options.dimensions, None)
    with routed(for_all_tokens(adapter, model.device)):
        return embedder.gather(map(model._reader.row, batch))["final"].numpy(force=True)


class RerankBody(QueryBody):
    runs_the_model = True
    neutral: ClassVar = {"priority": 0}

    query: _Input
    documents: list[_Input] = Field(max_length=MAX_INPUTS)
    top_n: Integer | None = Field(None, ge=0)
    return_documents: bool | None = None
    instruction: str | None = None
    truncate_prompt_tokens: Integer | None = None

    def answer(self, served: Served, run: RunTask) -> Json:
        name, adapter = served.resolve(self.model)
        _check_media(served, [self.query], "query")
        _check_media(served, self.documents, "document")
        max_length = None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        task = functools.partial(_rerank, served.policy.media, adapter, self.query, self.instruction, max_length)
        scores: list[float] = []
        tokens = 0
        for start in range(0, len(self.documents), _DOCUMENTS_AT_A_TIME):
            more, read = run(functools.partial(task, start, self.documents[start : start + _DOCUMENTS_AT_A_TIME]))
            scores += more
            tokens += read
        ranking = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        results = [{"index": index, "relevance_score": scores[index], **self._document(index)} for index in ranking]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": new_id("rerank-"), "model": name, "results": results, "usage": usage}

    def _document(self, index: int) -> Json:
        document = self.documents[index]
        if self.return_documents is False:
            return {}
        return {"document": {"text": document} if isinstance(document, str) else document}


@torch.no_grad()
def _rerank(
    limits: MediaLimits, adapter: int, query: _Input, instruction: str | None, max_length: int | None,
    first_index: int, documents: Sequence[_Input], model: Model,
) -> tuple[list[float], int]:  # fmt: skip
    """Returns the scores, and the tokens of their prompts."""
    prompts = RerankingPrompts(limited_reader(model, limits), model.config, query, instruction, max_length, None)
    prompts.documents_read = first_index
    with routed(for_all_tokens(adapter, model.device)):
        scores = rerank(model, model.network, model._runtime.room, model.new_cache(), prompts, documents, None)
    return scores.tolist(), prompts.tokens_read
