"""What the rest of zoo asks of a family's network."""

from collections import Counter

import torch
from torch import Tensor, nn

from zoo.errors import CheckpointError, InputError, UnsupportedError
from zoo.kernels.table import KernelChoice, Kernels
from zoo.models.batch import Batch, VisualTokens
from zoo.models.config import Config
from zoo.models.config.family import family_of
from zoo.models.layers.decoder import Decoder, Observer, VisionLanguageModel
from zoo.models.layers.linear import Linear
from zoo.models.layers.state import declared_states
from zoo.models.layers.vision import VisionTower
from zoo.models.layers.weights import Role, declarations_of, weight_of
from zoo.models.revision import trust_as_built


class Network(nn.Module):
    """A family's modules under their published names. A subclass sets `model` to its `Decoder`."""

    model: Decoder | VisionLanguageModel
    lm_head: Linear | None
    score: Linear | None  # a sequence classifier's head

    def __init__(self, config: Config, kernels: KernelChoice = "auto") -> None:
        super().__init__()
        self.config = config
        self.kernels = Kernels.choose(kernels)
        self.lm_head = None
        self.score = None
        if config.classifier:
            labels = len(config.classifier.labels)
            self.score = Linear(config.hidden_size, labels, self.kernels, role=Role.OTHER, precise=True)
        elif not config.tie_word_embeddings:
            self.lm_head = Linear(config.hidden_size, config.vocab_size, self.kernels, role=Role.HEAD)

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
        """The shape of one token's residual stream. With several streams it has more than one axis."""
        return self.decoder.stream_shape

    def embed(self, ids: Tensor, visual: VisualTokens | None = None) -> Tensor:
        """Token ids [T] to [T, *embedding_shape], with image features in their places."""
        return self.decoder._embed(ids, visual)

    def forward(
        self, tokens: Tensor, batch: Batch, observe: Observer | None = None, until: int | str = "final"
    ) -> Tensor:
        """Token ids [T], embeddings [T, H] or the result of `embed` to the final hidden states [T, H].

        `observe(layer, hidden)` is called with "embed", each block's index and "final". The pass ends at the layer
        `until`, and returns that.
        """
        return self.decoder(tokens, batch, observe or (lambda layer, hidden: None), until)

    def logits(self, hidden: Tensor) -> Tensor:
        """Final hidden states [..., H] to [..., vocabulary]."""
        self.require_head()
        if self.lm_head is not None:
            return self.lm_head(hidden)
        embedding = self.decoder.embed_tokens
        rows = hidden if hidden.dim() == 2 else hidden.reshape(-1, hidden.shape[-1])
        (logits,) = embedding.place.project(self.kernels, rows, [weight_of(embedding)], None)
        return logits if rows is hidden else logits.view(*hidden.shape[:-1], logits.shape[1])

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

    def require_classifier(self) -> Linear:
        """The head of a sequence classifier. Raises if there is none."""
        if self.score is None:
            raise InputError(
                "this model is no sequence classifier; zoo.load(..., num_labels=) gives it a head to train"
            )
        return self.score

    def require_head(self) -> None:
        """Raises if the checkpoint gave no weights for `logits`."""
        if self.config.classifier:
            raise InputError("this model is a sequence classifier, and predicts no tokens; use classify or rerank")
        if self.lm_head is None and (not self.config.tie_word_embeddings or self.decoder.embed_tokens.weight is None):
            raise CheckpointError(
                "the checkpoint has no lm_head.weight and no embedding tied to it, so it gives hidden states "
                '(logits=False) but no logits; set "tie_word_embeddings" in config.json if it should be tied'
            )


def build_on_meta(config: Config, kernels: KernelChoice) -> Network:
    """The network of the config's family, with no values. One that holds anything undeclared is refused."""
    with torch.device("meta"):
        network: Network = family_of(config.model_type).network(config, kernels)
    family = type(network).__name__
    for path, module in network.named_modules():
        declared = {*declarations_of(module), *(["activations"] if module is network.decoder.embed_tokens else [])}
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in declared:
                raise UnsupportedError(
                    f"{family} does not declare {path}.{name}, so nothing would fill it; use the layers of zoo.models, "
                    "or add_weight in a WeightOwner, and compute constants in forward"
                )
    for (name, layer), count in Counter((state.name, state.layer) for state in declared_states(network)).items():
        if count > 1:
            raise UnsupportedError(f"{family} declares the {name} of block {layer} {count} times; name each apart")
    trust_as_built(network)
    return network
