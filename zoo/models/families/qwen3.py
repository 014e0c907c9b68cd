"""Qwen3: a pre-norm decoder with grouped-query attention, a norm on each query and key head, and SwiGLU.

Qwen3-MoE is the same with experts for its feed-forward block (`layers/feed_forward.py`).
Activations are packed, [T, H]; `Batch` says which tokens belong together and where their cache is.
"""

from torch import Tensor, nn

from zoo.kernels.table import KernelChoice, Kernels
from zoo.models.batch import Batch
from zoo.models.config import Config
from zoo.models.layers.attend import attend, attention_weights
from zoo.models.layers.decoder import Decoder, Network
from zoo.models.layers.feed_forward import feed, feed_forward
from zoo.models.layers.rope import Rope
from zoo.models.layers.weights import Linear, RMSNorm, add, project


class Attention(nn.Module):
    def __init__(self, config: Config, kernels: Kernels, rope: Rope, index: int, qk_norm: bool) -> None:
        super().__init__()
        self.kernels, self.rope, self.index, self.head_dim = kernels, rope, index, config.head_dim
        width, kv_width = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.q_proj = Linear(config.hidden_size, width, kernels, config.attention_bias)
        self.k_proj = Linear(config.hidden_size, kv_width, kernels, config.attention_bias)
        self.v_proj = Linear(config.hidden_size, kv_width, kernels, config.attention_bias)
        self.o_proj = Linear(width, config.hidden_size, kernels, config.attention_bias)
        self.qk_norm = qk_norm
        if qk_norm:
            self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps, kernels)
            self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps, kernels)

    def forward(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        projected = project(x, [self.q_proj, self.k_proj, self.v_proj], self.kernels)
        q, k, v = (part.view(x.shape[0], -1, self.head_dim) for part in projected)
        norms = (self.q_norm, self.k_norm) if self.qk_norm else None
        mixed = attend(q, k, v, norms, self.rope, batch, self.index, self.kernels)
        return add(residual, self.o_proj, mixed.flatten(1))

    def attention_weights(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """[heads, queries, keys] for each sequence. A hook calls this with the arguments of `forward`."""
        q, k = (layer(x).view(x.shape[0], -1, self.head_dim) for layer in (self.q_proj, self.k_proj))
        norms = (self.q_norm, self.k_norm) if self.qk_norm else None
        return attention_weights(q, k, norms, self.rope, batch, self.kernels)


class DecoderLayer(nn.Module):
    def __init__(self, config: Config, kernels: Kernels, rope: Rope, index: int, qk_norm: bool) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, kernels)
        self.self_attn = Attention(config, kernels, rope, index, qk_norm)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, kernels)
        self.mlp = feed_forward(config, kernels, index)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = add(hidden, self.self_attn, self.input_layernorm(hidden), batch)
        return feed(hidden, self.mlp, self.post_attention_layernorm(hidden), batch)


def build_decoder(config: Config, kernels: Kernels, qk_norm: bool = True) -> Decoder:
    rope = Rope(config.rope)
    layers = (DecoderLayer(config, kernels, rope, index, qk_norm) for index in range(config.num_hidden_layers))
    return Decoder(config, layers, RMSNorm(config.hidden_size, config.rms_norm_eps, kernels))


class Qwen3(Network):
    """Qwen3, dense or with experts. It is built with random, frozen weights; `kernels` is as in `zoo.load`.

    `network.logits(network(ids, Batch.pack([len(ids)])))` gives the logits of one sequence.
    """

    qk_norm = True

    def __init__(self, config: Config, kernels: KernelChoice = "auto") -> None:
        super().__init__(config, kernels)
        self.model = build_decoder(config, self.kernels, self.qk_norm)
