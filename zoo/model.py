"""The object that `zoo.load` returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.generation.engine import Engine
from zoo.generation.options import Options, parse_options
from zoo.generation.reply import Piece, Reply
from zoo.inputs.frames import VideoSource
from zoo.inputs.image_files import ImageSource
from zoo.inputs.processor import Processor
from zoo.inputs.prompts import Prompt, Rendering, as_prompts
from zoo.models.cache import Cache
from zoo.models.config import Config
from zoo.models.positions import IMAGE, VIDEO
from zoo.tasks.features import Extractor, Pool, peek_processed, split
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._engine.budget.limit is None:
            return super()._apply(fn, recurse)
        moved = fn(self.network.decoder.embed_tokens.activations)
        if (moved.device, moved.dtype) != (self.device, self.dtype):
            raise InputError("a model under max_memory cannot be moved or cast; give device= and dtype= to zoo.load")
        return self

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
        pixel_values_videos: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        capture: Layer | Sequence[Layer] = (),
        logits: bool = True,
        hidden: bool = True,
        **unsupported: Any,
    ) -> Output:
        """Run padded [B, T] inputs, with transformers' keywords and shapes.

        `cache` is continued and extended. `capture` names layers to return: block indices, "embed" or "final".
        `logits=False` skips the head. With `hidden=False` too, a pass with no cache ends at the deepest captured layer.
        """
        refuse_keywords(unsupported)
        media = {IMAGE: (pixel_values, image_grid_thw), VIDEO: (pixel_values_videos, video_grid_thw)}
        inputs = Inputs(input_ids, inputs_embeds, attention_mask, position_ids, media, mm_token_type_ids)
        pool, budget = self._engine.pool, self._engine.budget
        with budget.hold():
            return forward(self.network, pool, budget, inputs, cache, capture, logits, hidden, logits_to_keep)

    def features(
        self,
        prompts: Prompt | Sequence[Prompt] | Mapping[str, Tensor] | Iterable[Mapping[str, Tensor]],
        *,
        layers: Layer | Sequence[Layer] = "final",
        pool: Pool = "last",
        batch_tokens: int | None = None,
        images: Sequence[ImageSource] | None = None,
        videos: Sequence[VideoSource] | None = None,
        thinking: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        raw: bool = False,
        add_generation_prompt: bool = True,
    ) -> dict[Layer, Any]:
        """The hidden states of each prompt, by layer. `prompts` may also be outputs of `processor`.

        pool: "last" and "mean" give [prompts, H]. "frames" (the mean of each image or group of frames) and None (every
            token) give a list with a [count, H] for each prompt.
        batch_tokens: the most tokens in one pass; a longer prompt runs alone.
        """
        extractor = Extractor.of(self, self.network, self._engine.budget, layers, pool, batch_tokens)
        reader = self._engine.reader
        rendering = Rendering(thinking, tools, raw, add_generation_prompt)
        processed, items = peek_processed(prompts)
        if not processed:
            return extractor.gather(map(reader.row, reader.prepare_each(as_prompts(items), rendering, images, videos)))
        if rendering != Rendering() or images is not None or videos is not None:
            raise InputError(
                "these prompts are already processed; give images, videos and prompt options to the processor"
            )
        return extractor.gather(row for inputs in items for row in split(inputs, self.network))

    def generate(
        self,
        prompt: Prompt,
        *,
        images: Sequence[ImageSource] | None = None,
        videos: Sequence[VideoSource] | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """The reply to a string (one user turn), a list of chat messages or a list of token ids.

        Sampling: `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `presence_penalty`, `repetition_penalty`,
        `seed`, `stop`, `ignore_eos`; those left out come from the checkpoint.
        The prompt: `thinking`, `tools`, `raw`, `add_generation_prompt`.
        """
        (reply,) = (
            piece.reply for piece in self.stream(prompt, images=images, videos=videos, **options) if piece.reply
        )
        return reply

    def stream(
        self,
        prompt: Prompt,
        *,
        images: Sequence[ImageSource] | None = None,
        videos: Sequence[VideoSource] | None = None,
        **options: Unpack[Options],
    ) -> Iterator[Piece]:
        """`generate`, a piece at a time. The last piece carries the whole reply. Drop the iterator to stop."""
        settings, rendering = parse_options(options, self._engine.defaults.sampling)
        prepared = self._engine.reader.prepare(prompt, rendering, images, videos)
        return (piece for _, piece in self._engine.run([prepared], settings))

    def generate_batch(self, prompts: Sequence[Prompt], **options: Unpack[Options]) -> list[Reply]:
        """A reply to each prompt, in order, computed together. Takes the options of `generate`."""
        settings, rendering = parse_options(options, self._engine.defaults.sampling)
        prepared = list(self._engine.reader.prepare_each(as_prompts(prompts), rendering))
        replies = {index: piece.reply for index, piece in self._engine.run(prepared, settings) if piece.reply}
        return [replies[index] for index in range(len(prepared))]
