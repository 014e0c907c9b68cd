"""The stack of blocks that every family has."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torch import Tensor, nn

from zoo.errors import InputError
from zoo.kernels.table import Kernels
from zoo.models.batch import Batch, VisualTokens
from zoo.models.config import Config
from zoo.models.layers import autocast, checkpointing
from zoo.models.layers.linear import Embedding
from zoo.models.layers.vision import VisionTower


@dataclass(frozen=True)
class Detour:
    """An observer's answer that makes the pass go on from other hidden states, which `batch` describes."""

    hidden: Tensor
    batch: Batch


Observer = Callable[[int | str, Tensor], object]


def _observed(observe: Observer, layer: int | str, hidden: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
    answer = observe(layer, hidden)
    return (answer.hidden, answer.batch) if isinstance(answer, Detour) else (hidden, batch)


class Decoder(nn.Module):
    """The token embedding, the blocks and the final norm. Each block is called as `(hidden, batch)`.

    A family with several residual streams subclasses it: it sets `stream_shape`, and overrides `to_streams` and
    `from_streams`. `norm` may then be None.
    """

    checkpointing = False

    def __init__(self, config: Config, layers: Iterable[nn.Module], norm: nn.Module | None) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.norm = norm
        self.stream_shape: tuple[int, ...] = (config.hidden_size,)
        self._width = config.hidden_size

    def to_streams(self, embeddings: Tensor) -> Tensor:
        """Embeddings [T, H] to the residual stream that the first block reads, [T, *stream_shape]."""
        return embeddings

    def from_streams(self, hidden: Tensor) -> Tensor:
        """The last block's residual stream to the final hidden states that the head reads, [T, H]."""
        return hidden if self.norm is None else self.norm(hidden)

    def _embed(self, tokens: Tensor, visual: VisualTokens | None) -> Tensor:
        embeddings = tokens if tokens.is_floating_point() else self.embed_tokens(tokens)
        embeddings = autocast.narrowed(embeddings)
        if embeddings.shape[1:] != (self._width,):  # They are several streams already.
            return embeddings
        if visual:
            embeddings = embeddings.index_copy(0, visual.rows, visual.features[:, 0])
        return self.to_streams(embeddings)

    def forward(self, tokens: Tensor, batch: Batch, observe: Observer, until: int | str = "final") -> Tensor:
        """The work of `Network.forward`."""
        if batch.ids is None and not tokens.is_floating_point():
            batch = replace(batch, ids=tokens)
        hidden = self._embed(tokens, batch.visual)
        hidden, batch = _observed(observe, "embed", hidden, batch)
        if until == "embed":
            return hidden
        for index, layer in enumerate(self.layers):
            before = hidden
            hidden = checkpointing.call(layer, hidden, batch, recompute=self.checkpointing and not batch.stored)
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
                hidden = hidden.index_add(0, visual.rows, self.to_streams(visual.features[:, index + 1]))
        return _observed(observe, "final", self.from_streams(hidden), batch)[0]


class VisionLanguageModel(nn.Module):
    """A decoder and, unless the config leaves it out, a tower."""

    def __init__(self, config: Config, kernels: Kernels, decoder: Decoder) -> None:
        super().__init__()
        self.visual = VisionTower(config.vision, kernels) if config.vision else None
        self.language_model = decoder
