"""The object that `zoo.load` returns."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn

from zoo.cache.handle import Cache
from zoo.checkpoint.origin import Origin
from zoo.checkpoint.staging import folder_to_write
from zoo.devices import parse_dtype
from zoo.engine.admission import Engine
from zoo.errors import InputError
from zoo.hub.locate import Source
from zoo.inputs.frames import VideoSource
from zoo.inputs.image_files import ImageSource
from zoo.inputs.processor import Processor
from zoo.inputs.prompts import Prompt, as_prompts
from zoo.inputs.rendering import ReasoningEffort, Rendering, Tool
from zoo.lora.adapter import Adapter
from zoo.lora.targets import add_lora
from zoo.models.config import Config
from zoo.models.positions import IMAGE, VIDEO
from zoo.parallel.mesh import refuse_under_fsdp
from zoo.replies.reply import Piece, Reply
from zoo.sampling.options import Options, parse_options
from zoo.saving.gathering import write_whole
from zoo.saving.saver import Saver
from zoo.tasks import score as scoring
from zoo.tasks.features import Extractor, Pool, peek_processed, read_batch_tokens, split
from zoo.tasks.forward import Output, Request, forward
from zoo.tasks.keywords import read_keywords
from zoo.tasks.layers import Layer
from zoo.tasks.tokens import Inputs


class Model(nn.Module):
    """A network with its processor and its generation engine. Make one with `zoo.load` or `zoo.from_config`."""

    def __init__(self, engine: Engine, origin: Origin, adapter: Adapter | None = None) -> None:
        super().__init__()
        self.network = engine.network
        self.processor = Processor(engine.reader)
        self._engine, self._saver, self._adapter = engine, Saver(self.network, origin), adapter
        if adapter and not engine.room.limited:  # A streamed model is never saved.
            self._saver.watch_base(as_stored=True)

    @property
    def config(self) -> Config:
        """The sizes of the whole model, also on a mesh."""
        return ranks.config if (ranks := self._engine.ranks) else self.network.config

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        return self.network.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the activations. On a CPU the weights may be narrower."""
        return self.network.dtype

    @property
    def layers(self) -> nn.ModuleList:
        """The blocks. Each is called as `(hidden, batch)` and returns the residual stream, packed as [T, H]."""
        return self.network.decoder.layers

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """Or DDP would broadcast all quantised weights in every step. No buffer ever changes."""
        return [name for name, _ in self.named_buffers()]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if not self._engine.room.limited:
            before = self.device, self.dtype
            super()._apply(fn, recurse)
            if before != (self.device, self.dtype):
                self._engine.reset()
            return self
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

    def clear_prefix_cache(self) -> None:
        """Forget what generation has kept of earlier prompts. Changes of weights, adapters and hooks do so already."""
        self._engine.forget()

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
        labels: Tensor | None = None,
        num_items_in_batch: int | Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        capture: Layer | Sequence[Layer] = (),
        share_prefix: bool | int = False,
        logits: bool | None = None,
        hidden: bool = True,
        balance_loss: bool | float = False,
        **unsupported: Any,
    ) -> Output:
        """Run padded [B, T] inputs, with transformers' keywords and shapes.

        `cache` is continued and extended. `capture` names layers to return: block indices, "embed" or "final".
        `logits=False` skips the head. With `hidden=False` too, a pass with no cache ends at the deepest captured layer.
        `labels` gives the loss, and no logits unless `logits=True`; `balance_loss` adds the router's, with the
        config's weight or this one. `share_prefix` runs once what rows begin with: True finds it, or give its length.
        """
        boundaries = read_keywords(unsupported)
        pool, room = self._engine.pool, self._engine.room
        media = {IMAGE: (pixel_values, image_grid_thw), VIDEO: (pixel_values_videos, video_grid_thw)}
        inputs = Inputs(input_ids, inputs_embeds, attention_mask, position_ids, media, mm_token_type_ids, boundaries)
        request = Request(
            capture, logits, hidden, logits_to_keep, share_prefix, labels, num_items_in_batch, balance_loss
        )
        if ranks := self._engine.ranks:
            ranks.agree(inputs, request, getattr(cache, "lengths", None), torch.is_grad_enabled())
        with room.hold():
            if isinstance(input_ids, scoring.Continuations):
                return scoring.run(self.network, room, input_ids)
            return forward(self.network, pool, room, inputs, cache, request)

    def features(
        self,
        prompts: Prompt | Sequence[Prompt] | Mapping[str, Tensor] | Iterable[Mapping[str, Tensor]],
        *,
        layers: Layer | Sequence[Layer] = "final",
        pool: Pool = "last",
        batch_tokens: int | None = None,
        share_prefix: bool | int = False,
        images: Sequence[ImageSource] | None = None,
        videos: Sequence[VideoSource] | None = None,
        thinking: bool | None = None,
        tools: Sequence[Tool] | None = None,
        raw: bool = False,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: ReasoningEffort | None = None,
    ) -> dict[Layer, Any]:
        """The hidden states of each prompt, by layer. `prompts` may also be outputs of `processor`.

        pool: "last" and "mean" give [prompts, H]. "frames" (the mean of each image or group of frames) and None (every
            token) give a list with a [count, H] for each prompt.
        batch_tokens: the most tokens in one pass; a longer prompt runs alone.
        share_prefix: as in `forward`, among the prompts of each pass.
        """
        extractor = Extractor.of(self, self.network, self._engine.room, layers, pool, batch_tokens, share_prefix)
        reader = self._engine.reader
        opened = add_generation_prompt and not continue_final_message
        rendering = Rendering(
            thinking, tools, raw, opened, False, continue_final_message, chat_template_kwargs, reasoning_effort
        )
        processed, items = peek_processed(prompts)
        if not processed:
            return extractor.gather(map(reader.row, reader.prepare_each(as_prompts(items), rendering, images, videos)))
        if rendering != Rendering() or images is not None or videos is not None:
            raise InputError(
                "these prompts are already processed; give images, videos and prompt options to the processor"
            )
        return extractor.gather(row for inputs in items for row in split(inputs, self.network))

    def score(
        self,
        prompt: Prompt,
        candidates: Sequence[scoring.Candidate],
        *,
        images: Sequence[ImageSource] | None = None,
        videos: Sequence[VideoSource] | None = None,
        thinking: bool | None = False,
        tools: Sequence[Tool] | None = None,
        raw: bool = False,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: ReasoningEffort | None = None,
    ) -> Tensor:
        """fp32 [candidates]: the summed log-probability of each, a string or a list of ids, after the prompt.

        The prompt and its pictures run once. No end-of-turn token is added to a candidate.
        """
        reader = self._engine.reader
        rendering = _rendering_to_score(
            thinking, tools, raw, add_generation_prompt, continue_final_message, chat_template_kwargs, reasoning_effort
        )
        prepared = reader.prepare(prompt, rendering, images, videos)
        group = prepared, scoring.read_candidates(candidates, prepared, reader, self.config.context_length)
        return scoring.score(self, reader, [group], 1)[0]

    def score_batch(
        self,
        prompts: Sequence[Prompt],
        candidates: Sequence[Sequence[scoring.Candidate]],
        *,
        batch_tokens: int | None = None,
        thinking: bool | None = False,
        tools: Sequence[Tool] | None = None,
        raw: bool = False,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: ReasoningEffort | None = None,
    ) -> list[Tensor]:
        """`score` for each prompt and its own list of candidates, packed into passes of up to `batch_tokens`."""
        reader, each = self._engine.reader, as_prompts(prompts)
        token_room = read_batch_tokens(batch_tokens, self.network, self._engine.room, 0)
        rendering = _rendering_to_score(
            thinking, tools, raw, add_generation_prompt, continue_final_message, chat_template_kwargs, reasoning_effort
        )
        prepared = reader.prepare_each(each, rendering)
        groups = scoring.read_groups(prepared, len(each), candidates, reader, self.config.context_length)
        return scoring.score(self, reader, groups, token_room)

    def generate(
        self,
        prompt: Prompt = "",
        *,
        images: Sequence[ImageSource] | None = None,
        videos: Sequence[VideoSource] | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """The reply to a string (one user turn), a list of chat messages or a list of token ids.

        Sampling: `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `presence_penalty`, `repetition_penalty`,
        `seed`, `stop`, `ignore_eos`; those left out come from the checkpoint.
        The reply: `logprobs`, `json_schema`. Its speed: `speculate`.
        The prompt: `thinking`, `reasoning_effort`, `tools`, `raw`, `add_generation_prompt`, `continue_final_message`,
        `chat_template_kwargs`.
        """
        (reply,) = (
            piece.reply for piece in self.stream(prompt, images=images, videos=videos, **options) if piece.reply
        )
        return reply

    def stream(
        self,
        prompt: Prompt = "",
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
        return self._engine.replies(as_prompts(prompts), rendering, settings)

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: Mapping[str, Any] | None = None) -> None:
        """Keep only each block's input for the backward pass, which runs the block again. The tower's blocks too."""
        if set(gradient_checkpointing_kwargs or ()) - {"use_reentrant"}:  # Either form gives the same gradients.
            raise InputError("gradient_checkpointing_enable takes none of torch's options but use_reentrant")
        self.network.set_checkpointing(True)

    def gradient_checkpointing_disable(self) -> None:
        """Keep every activation again."""
        self.network.set_checkpointing(False)

    def add_lora(
        self,
        rank: int = 16,
        alpha: float | None = None,
        dropout: float = 0.0,
        targets: str | Sequence[str] | None = None,
        *,
        use_rslora: bool = False,
        rank_pattern: Mapping[str, int] | None = None,
        alpha_pattern: Mapping[str, float] | None = None,
        modules_to_save: Sequence[str] | None = None,
    ) -> Self:
        """Add a trainable adapter that changes nothing yet, and freeze the rest.

        alpha: twice the rank by default. dropout: acts after `model.train()`.
        targets: "attention", "delta_rule" and "feed_forward" (the default), "experts", "vision", or the ends of layers'
            names, such as "q_proj". The other keywords are peft's.
        """
        self._refuse_streamed("add_lora")
        refuse_under_fsdp(self.network, "add_lora", "call it before fully_shard")
        if self._engine.ranks:
            raise InputError("add_lora cannot be combined with mesh; train an adapter under FSDP2")
        if self._adapter:
            raise InputError("the model has an adapter; train that with unfreeze_adapter(), or merge_adapter() first")
        self._saver.watch_base(as_stored=False)
        self._adapter = add_lora(
            self.network, rank, alpha, dropout, targets, use_rslora, rank_pattern, alpha_pattern, modules_to_save
        )
        return self

    def unfreeze_adapter(self) -> Self:
        """Make a loaded adapter trainable."""
        self._refuse_streamed("unfreeze_adapter")
        for parameter in self._require_adapter("unfreeze_adapter").parameters():
            parameter.requires_grad_()
        return self

    def disable_adapter(self) -> contextlib.AbstractContextManager[None]:
        """Within `with`, this is the base model. A cache keeps what it read with or without the adapter."""
        if self._adapter and self._adapter.originals:
            refuse_under_fsdp(self.network, "disable_adapter with modules_to_save", "load the base a second time")
        return self._adapter.disabled() if self._adapter else contextlib.nullcontext()

    def merge_adapter(self) -> Self:
        """Add the adapter into the weights, each rounded to its own dtype, and remove it."""
        self._refuse_streamed("merge_adapter")
        refuse_under_fsdp(self.network, "merge_adapter", "save() writes the merged weights")
        self._require_adapter("merge_adapter").merge()
        self._adapter = None
        self._saver.forget_base()
        return self

    def save_adapter(self, folder: Source) -> None:
        """Write the adapter in peft's format. Under FSDP2, every rank calls this."""
        adapter = self._require_adapter("save_adapter")
        write = partial(self._saver.save_adapter, adapter, folder_to_write(folder))
        write_whole(self, self.network, None, adapter.parameters, write)

    def save(self, folder: Source, *, dtype: torch.dtype | str | None = None) -> None:
        """Write a checkpoint that transformers loads too, with any adapter merged in. The model stays as it is.

        Weights keep their dtypes unless `dtype` is given. `folder` may be the one that the model came from.
        On a mesh and under FSDP2, every rank calls this.
        """
        self._refuse_streamed("save")
        adapter = self._adapter if self._adapter and self._adapter.enabled else None
        write = partial(self._saver.save, adapter, folder_to_write(folder), parse_dtype(dtype, "dtype"))
        write_whole(self, self.network, self._engine.ranks, self.network.parameters, write)

    def _require_adapter(self, action: str) -> Adapter:
        if self._adapter is None:
            raise InputError(f"{action} needs an adapter; call add_lora, or load one with adapter=")
        if not self._adapter.enabled:
            raise InputError(f"{action} cannot be called within disable_adapter")
        return self._adapter

    def _refuse_streamed(self, action: str) -> None:
        if self._engine.room.limited:
            raise InputError(f"{action} cannot be combined with max_memory; load the model without it")


def _rendering_to_score(
    thinking: bool | None,
    tools: Sequence[Tool] | None,
    raw: bool,
    add_generation_prompt: bool,
    continue_final_message: bool | str,
    chat_template_kwargs: Mapping[str, Any] | None,
    reasoning_effort: ReasoningEffort | None,
) -> Rendering:
    """`thinking=False` and `add_generation_prompt=True` are the defaults of `score`, so they yield to the others."""
    return Rendering(
        None if thinking is False else thinking,
        tools,
        raw,
        add_generation_prompt and not continue_final_message,
        continue_final_message=continue_final_message,
        chat_template_kwargs=chat_template_kwargs,
        reasoning_effort=reasoning_effort,
        default_thinking=thinking,
    )
