"""Embeddings: each input's prompt, and the pooling of its final hidden states to one vector of length 1."""

import numbers
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import InputError, UnsupportedError, suggestion
from zoo.inputs.prompts import Prepared, PromptReader
from zoo.inputs.rows import Row
from zoo.memory.room import Room
from zoo.models.config import Config
from zoo.models.network import Network
from zoo.retrieval.encoding import Encoder, Turn, choose_pipeline
from zoo.retrieval.items import Item, naming, read_instruction
from zoo.tasks.features import Extractor, read_batch_tokens
from zoo.tasks.forward import Output
from zoo.tasks.layers import Layer

WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"
_QUERY = "Instruct: {}\nQuery:"
_TEXT_PROMPTS = {"query": _QUERY.format(WEB_SEARCH), "document": ""}
_VISION_PROMPTS = {"default": "Represent the user's input."}
_USUAL_LENGTH = 8192
_GGUF_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}


@dataclass(frozen=True)
class EmbeddingOptions:
    """The keywords of `embed` that decide its result, unchecked."""

    instruction: Any = None
    dimensions: Any = None
    max_length: Any = None
    prompt_name: Any = None
    recipe: Any = None


class EmbeddingPrompts:
    """Turns inputs into prompts, as the checkpoint's sentence-transformers files say, or else as Qwen's recipes do."""

    def __init__(self, reader: PromptReader, config: Config, options: EmbeddingOptions) -> None:
        self.pipeline = pipeline = choose_pipeline(reader, options.recipe)
        if pipeline and not pipeline.pooling:
            raise InputError('this checkpoint is a cross-encoder, with no pooling; use rerank, or recipe="qwen"')
        self._encoder = Encoder(reader, config, pipeline, options.max_length, _USUAL_LENGTH)
        self._is_chat = pipeline.template_options is not None if pipeline else self._encoder.has_processor
        self._prompt = self._choose_prompt(read_instruction(options.instruction), options.prompt_name)
        self._pools_prompt = self._is_chat or not pipeline or pipeline.pools_prompt
        if self._is_chat:
            self._encoder.require_roles(*["system"] * bool(self._prompt), "user")

    @property
    def unpooled_tokens(self) -> int:
        """How many tokens at the start of each prompt the pooling leaves out."""
        if self._pools_prompt or not self._prompt:
            return 0
        ids = self._encoder.text(self._prompt)
        return len(ids) - (ids[-1] in self._encoder.vocabulary.control_ids)

    def prepare(self, value: Any) -> Prepared:
        item, reader = Item.read(value), self._encoder.reader
        if item.instruction and not self._pools_prompt:
            raise InputError("this model leaves its prompt out of the pooling, so give one instruction for all inputs")
        prompt = self._from_instruction(item.instruction) if item.instruction else self._prompt
        if not self._is_chat:
            return reader.checked(Prepared(self._encoder.text(prompt + item.require_text())))
        turns: list[Turn] = [("system", [prompt])] if prompt else []
        turns.append(("user", item.parts if self.pipeline else item.as_qwen_reads_it(reader.pictures)))
        return reader.checked(self._encoder.chat(turns))

    def rows(self, inputs: Iterable[Any]) -> Iterator[Row]:
        for index, value in enumerate(inputs):
            with naming(f"input {index}"):
                row = self._encoder.reader.row(self.prepare(value))
            yield row

    def _choose_prompt(self, instruction: str | None, name: Any) -> str:
        built_in = _VISION_PROMPTS if self._is_chat else _TEXT_PROMPTS
        prompts = self.pipeline.prompts if self.pipeline else built_in
        if name is None and instruction:
            return self._from_instruction(instruction)
        if name is None:
            return self.pipeline.default_prompt if self.pipeline else prompts.get("default", "")
        if instruction is not None:
            raise InputError("instruction and prompt_name both choose the prompt; give one of them")
        if not isinstance(name, str) or name not in prompts:
            raise InputError(f"there is no prompt {name!r}{suggestion(name, prompts)}; there are {', '.join(prompts)}")
        return prompts[name]

    def _from_instruction(self, instruction: str) -> str:
        if not self._is_chat:
            return _QUERY.format(instruction)
        if self.pipeline:
            return instruction
        sentence = instruction.strip() or _VISION_PROMPTS["default"]
        return sentence if unicodedata.category(sentence[-1]).startswith("P") else f"{sentence}."


@dataclass(frozen=True, kw_only=True)
class Embedder(Extractor):
    """An extractor whose "final" features are embeddings, in fp32."""

    modes: tuple[str, ...]  # sentence-transformers' poolings, whose results are joined
    unpooled_tokens: int
    dimensions: int

    def _pooled(self, hidden: Tensor, row: Row) -> Tensor:
        if len(hidden) <= self.unpooled_tokens:
            raise InputError("an input has no tokens to pool besides its prompt; give some text")
        vector = torch.cat([_pool(hidden[self.unpooled_tokens :], mode, self.unpooled_tokens) for mode in self.modes])
        return F.normalize(vector[: self.dimensions], dim=0)

    def _no_vectors(self, layer: Layer) -> Tensor:
        return torch.empty(0, self.dimensions, device=self.network.device, dtype=torch.float32)


def make_embedder(
    call: Callable[..., Output], network: Network, room: Room,
    prompts: EmbeddingPrompts, dimensions: Any, batch_tokens: Any,
) -> Embedder:  # fmt: skip
    pipeline = prompts.pipeline
    modes = pipeline.pooling if pipeline else (_pooling_without_pipeline(network.config),)
    width = len(modes) * network.config.hidden_size
    if dimensions is None:
        dimensions = min(width, (pipeline and pipeline.dimensions) or width)
    if isinstance(dimensions, bool) or not isinstance(dimensions, numbers.Integral) or not 0 < int(dimensions) <= width:
        raise InputError(f"dimensions must be an integer from 1 to the model's {width:,}, not {dimensions!r}")
    return Embedder(
        call, network, ["final"], "last", read_batch_tokens(batch_tokens, network, room, 1), room, share=True,
        modes=modes, unpooled_tokens=prompts.unpooled_tokens, dimensions=int(dimensions),
    )  # fmt: skip


def _pooling_without_pipeline(config: Config) -> str:
    """Qwen's models pool their last token, and a GGUF file may name another way."""
    settings = config._fields.section("text_config") if "text_config" in config._fields else config._fields
    if "gguf_pooling_type" not in settings:
        return "lasttoken"
    if (number := settings.integer("gguf_pooling_type")) not in _GGUF_POOLING:
        raise UnsupportedError(f"the GGUF file has the pooling_type {number}; zoo implements 1, 2 and 3")
    return _GGUF_POOLING[number]


def _pool(hidden: Tensor, mode: str, first_place: int) -> Tensor:
    """[tokens, H] to fp32 [H]. `first_place` is where these tokens begin in their prompt."""
    if mode in ("cls", "lasttoken"):
        return hidden[0 if mode == "cls" else -1].float()
    if mode == "max":
        return hidden.amax(0).float()
    if mode == "weightedmean":
        weights = torch.arange(len(hidden), device=hidden.device, dtype=torch.float32) + first_place + 1
        return weights @ hidden.float() / weights.sum()
    divisors = {"mean": len(hidden), "mean_sqrt_len_tokens": len(hidden) ** 0.5}
    return hidden.sum(0, dtype=torch.float32) / divisors[mode]
