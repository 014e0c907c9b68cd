"""A model's methods that give one vector or one score for each input."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor

from zoo.errors import InputError
from zoo.inputs.prompt_forms import Prompt, as_prompts
from zoo.inputs.rendering import TemplateOptions, Tool
from zoo.inputs.rows import Row
from zoo.model.base import ModelBase
from zoo.retrieval.embedding import EmbeddingOptions, EmbeddingPrompts, make_embedder
from zoo.retrieval.heads import HeadRunner
from zoo.retrieval.items import Input, as_inputs, naming
from zoo.retrieval.reranking import RerankingPrompts, rerank
from zoo.tasks.features import read_batch_tokens


class Retrieval(ModelBase):
    def embed(
        self,
        inputs: Input | Iterable[Input],
        instruction: str | None = None,
        dimensions: int | None = None,
        max_length: int | None = None,
        *,
        prompt_name: str | None = None,
        recipe: Literal["qwen"] | None = None,
        batch_tokens: int | None = None,
    ) -> Tensor:
        """fp32 [inputs, dimensions], each of length 1. An input is a text, a PIL image, or a mapping of "text",
        "image" and "video".

        instruction: the task, for queries. Or `prompt_name` names one of the model's own prompts, such as "query".
        dimensions: keeps the first ones. max_length: cuts longer prompts to this many tokens.
        recipe: "qwen" follows Qwen's published recipe even if the checkpoint has sentence-transformers' files.
        """
        options = EmbeddingOptions(instruction, dimensions, max_length, prompt_name, recipe)
        prompts = EmbeddingPrompts(self._reader, self.config, options)
        embedder = make_embedder(self, self.network, self._runtime.room, prompts, dimensions, batch_tokens)
        return embedder.gather(prompts.rows(as_inputs(inputs)))["final"]

    def rerank(
        self,
        query: Input,
        documents: Input | Iterable[Input],
        instruction: str | None = None,
        max_length: int | None = None,
        *,
        recipe: Literal["qwen"] | None = None,
        batch_tokens: int | None = None,
    ) -> Tensor:
        """fp32 [documents], in their order: how well each answers the query, from 0 to 1.

        The instruction and the query run once. The inputs and the keywords are those of `embed`.
        """
        prompts = RerankingPrompts(self._reader, self.config, query, instruction, max_length, recipe)
        room = self._runtime.room
        return rerank(self, self.network, room, self.new_cache(), prompts, as_inputs(documents), batch_tokens)

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        raw: bool = True,
        add_generation_prompt: bool = False,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        batch_tokens: int | None = None,
    ) -> Tensor:
        """fp32 [prompts, labels]: a sequence classifier's logits for texts, lists of messages or lists of ids.

        A text is read as it is, or with `raw=False` as a user's turn. The other keywords are those of `features`.
        """
        self.network.require_classifier()
        if raw not in (True, False):
            raise InputError(f"raw must be True or False, not {raw!r}")
        reader, room = self._reader, self._runtime.room

        def rows() -> Iterator[Row]:
            for index, prompt in enumerate(as_prompts(prompts)):
                is_raw = raw and isinstance(prompt, str)
                if is_raw and add_generation_prompt:
                    raise InputError("add_generation_prompt needs the chat template; pass messages, or raw=False")
                rendering = TemplateOptions(
                    None, tools, is_raw, add_generation_prompt, False, False, chat_template_kwargs
                )
                with naming(f"prompt {index}"):
                    row = reader.row(reader.prepare(prompt, rendering))
                yield row

        tokens_in_a_pass = read_batch_tokens(batch_tokens, self.network, room, 0)
        return HeadRunner(self, self.network, ["final"], "last", tokens_in_a_pass, room, True).gather(rows())["final"]
