"""The object that `zoo.load` returns."""

from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.generation.engine import Engine
from zoo.generation.options import Options, parse_options
from zoo.generation.reply import Piece, Reply
from zoo.inputs.image_files import ImageSource
from zoo.inputs.processor import Processor
from zoo.inputs.prompts import Prompt, as_prompts
from zoo.models.cache import Cache
from zoo.models.config import Config
from zoo.tasks.forward import Inputs, Layer, Output, forward, refuse_keywords


class Model(nn.Module):
    """A network with its processor and its generation engine. Make one with `zoo.load` or `zoo.from_config`."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.network = engine.network
        self.processor = Processor(engine.reader)
        self._engine = engine

    @property
    def config(self) -> Config:
        return self.network.config

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the activations. On a CPU the weights may be narrower."""
        return self.network.dtype

    @property
    def layers(self) -> nn.ModuleList:
        """The blocks. Each is called as `(hidden, batch)` and returns the residual stream, packed as [T, H]."""
        return self.network.decoder.layers

    def get_input_embeddings(self) -> nn.Module:
        """The token embedding."""
        return self.network.decoder.embed_tokens

    def new_cache(self) -> Cache:
        """An empty cache, for `model(ids, cache=cache)`."""
        return Cache(self._engine.pool)

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        capture: Layer | Sequence[Layer] = (),
        logits: bool = True,
        **unsupported: Any,
    ) -> Output:
        """Run padded [B, T] inputs, with transformers' keywords and shapes.

        `cache` is continued and extended. `capture` names layers to return: block indices, "embed" or "final".
        `logits=False` skips the head.
        """
        refuse_keywords(unsupported)
        inputs = Inputs(
            input_ids, inputs_embeds, attention_mask, position_ids, pixel_values, image_grid_thw, mm_token_type_ids
        )
        return forward(self.network, self._engine.pool, inputs, cache, capture, logits, logits_to_keep)

    def generate(
        self, prompt: Prompt, *, images: Sequence[ImageSource] | None = None, **options: Unpack[Options]
    ) -> Reply:
        """The reply to a string (one user turn), a list of chat messages or a list of token ids.

        Sampling: `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `presence_penalty`, `repetition_penalty`,
        `seed`, `stop`, `ignore_eos`; those left out come from the checkpoint.
        The prompt: `thinking`, `tools`, `raw`, `add_generation_prompt`.
        """
        (reply,) = (piece.reply for piece in self.stream(prompt, images=images, **options) if piece.reply)
        return reply

    def stream(
        self, prompt: Prompt, *, images: Sequence[ImageSource] | None = None, **options: Unpack[Options]
    ) -> Iterator[Piece]:
        """`generate`, a piece at a time. The last piece carries the whole reply. Drop the iterator to stop."""
        settings, rendering = parse_options(options, self._engine.defaults.sampling)
        return (
            piece for _, piece in self._engine.run([self._engine.reader.prepare(prompt, rendering, images)], settings)
        )

    def generate_batch(self, prompts: Sequence[Prompt], **options: Unpack[Options]) -> list[Reply]:
        """A reply to each prompt, in order, computed together. Takes the options of `generate`."""
        settings, rendering = parse_options(options, self._engine.defaults.sampling)
        prepared = []
        for index, prompt in enumerate(as_prompts(prompts)):
            try:
                prepared.append(self._engine.reader.prepare(prompt, rendering))
            except InputError as error:
                raise InputError(f"prompt {index}: {error}") from error
        replies = {index: piece.reply for index, piece in self._engine.run(prepared, settings) if piece.reply}
        return [replies[index] for index in range(len(prepared))]
