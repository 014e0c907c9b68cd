"""The stack of blocks that every family has, and what the rest of zoo asks of a family."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zoo.errors import CheckpointError, InputError
from zoo.kernels.table import KernelChoice, Kernels
from zoo.models.batch import Batch, VisualTokens
from zoo.models.config import Config
from zoo.models.layers.checkpointing import run
from zoo.models.layers.vision import VisionTower
from zoo.models.layers.weights import Embedding, Linear, RMSNorm


@dataclass(frozen=True)
class Detour:
    """What an observer returns to have the pass go on from other hidden states, which this batch describes."""

    hidden: Tensor
    batch: Batch


Observer = Callable[[int | str, Tensor], object]


def _observed(observe: Observer, layer: int | str, hidden: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
    answer = observe(layer, hidden)
    return (answer.hidden, answer.batch) if isinstance(answer, Detour) else (hidden, batch)


class Decoder(nn.Module):
    checkpointing = False

    def __init__(self, config: Config, layers: Iterable[nn.Module], norm: RMSNorm) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.norm = norm

    def forward(self, tokens: Tensor, batch: Batch, observe: Observer, until: int | str = "final") -> Tensor:
        hidden = tokens if tokens.is_floating_point() else self.embed_tokens(tokens)
        if visual := batch.visual:
            hidden = hidden.index_copy(0, visual.rows, visual.features[:, 0])
        hidden, batch = _observed(observe, "embed", hidden, batch)
        if until == "embed":
            return hidden
        for index, layer in enumerate(self.layers):
            before, hidden = hidden, run(layer, hidden, batch, again=self.checkpointing and not batch.stored)
            if not isinstance(hidden, Tensor) or hidden.shape != before.shape:
                raise InputError(
                    f"a hook on block {index} must return one tensor of shape {list(before.shape)}, or None"
                )
            hidden = hidden.to(before.dtype)  # Steering by an fp32 vector widens it.
            hidden, batch = _observed(observe, index, hidden, batch)
            if until == index:
                return hidden
            visual = batch.visual
            if visual and index + 1 < visual.features.shape[1]:  # Deepstack: the tower's earlier blocks join in.
                hidden = hidden.index_add(0, visual.rows, visual.features[:, index + 1])
        return _observed(observe, "final", self.norm(hidden), batch)[0]


class VisionLanguageModel(nn.Module):
    """A decoder and, unless the config leaves it out, a tower."""

    def __init__(self, config: Config, kernels: Kernels, decoder: Decoder) -> None:
        super().__init__()
        self.visual = VisionTower(config.vision, kernels) if config.vision else None
        self.language_model = decoder


class Network(nn.Module):
    """A family's modules under their published names. A subclass sets `model`."""

    model: Decoder | VisionLanguageModel
    lm_head: Linear | None

    def __init__(self, config: Config, kernels: KernelChoice) -> None:
        super().__init__()
        self.config, self.kernels = config, Kernels.choose(kernels)
        self.lm_head = (
            None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size, self.kernels)
        )

    @property
    def decoder(self) -> Decoder:
        """The module with `embed_tokens`, `layers` and `norm`."""
        return self.model.language_model if isinstance(self.model, VisionLanguageModel) else self.model

    @property
    def tower(self) -> VisionTower | None:
        """The vision tower, if there is one."""
        return self.model.visual if isinstance(self.model, VisionLanguageModel) else None

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        return self.decoder.embed_tokens.activations.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the activations."""
        return self.decoder.embed_tokens.activations.dtype

    @property
    def embedding_shape(self) -> tuple[int, ...]:
        """Of one token. A family with several residual streams has more than one axis."""
        return (self.config.hidden_size,)

    def embed(self, ids: Tensor, visual: VisualTokens | None = None) -> Tensor:
        """Token ids [T] to [T, *embedding_shape], with image features in their places."""
        embeddings = self.decoder.embed_tokens(ids)
        return embeddings.index_copy(0, visual.rows, visual.features[:, 0]) if visual else embeddings

    def forward(
        self, tokens: Tensor, batch: Batch, observe: Observer | None = None, until: int | str = "final"
    ) -> Tensor:
        """Token ids [T] or embeddings [T, H] to the final hidden states [T, H].

        `observe(layer, hidden)` is called with "embed", each block's index and "final". The pass ends at the layer
        `until`, and returns that.
        """
        return self.decoder(tokens, batch, observe or (lambda layer, hidden: None), until)

    def logits(self, hidden: Tensor) -> Tensor:
        """Final hidden states [T, H] to [T, vocabulary]."""
        self.require_head()
        if self.lm_head is not None:
            return self.lm_head(hidden)
        return self.kernels.project(hidden, [self.decoder.embed_tokens.matrix()])[0]

    def set_checkpointing(self, enabled: bool) -> None:
        """Whether the blocks of the decoder and the tower run again in the backward pass."""
        for stack in (self.decoder, self.tower):
            if stack is not None:
                stack.checkpointing = enabled

    def require_tower(self) -> VisionTower:
        """The tower. Raises if there is none."""
        if self.tower is None:
            raise InputError("this model has no vision tower, so it takes no pixels")
        return self.tower

    def require_head(self) -> None:
        """Raises if the checkpoint gave no weights for `logits`."""
        if self.lm_head is None and (not self.config.tie_word_embeddings or self.decoder.embed_tokens.weight is None):
            raise CheckpointError(
                "the checkpoint has no lm_head.weight and no embedding tied to it, so it gives hidden states "
                '(logits=False) but no logits; set "tie_word_embeddings" in config.json if it should be tied'
            )
