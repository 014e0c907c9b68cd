"""Qwen3: a pre-norm decoder with grouped-query attention, a norm on each query and key head, and SwiGLU.

Qwen3-MoE is the same with experts for its feed-forward block (`layers/feed_forward.py`).
Activations are packed, [T, H]; `Batch` says which tokens belong together and where their cache is.
"""

from functools import partial
from typing import ClassVar

from torch import Tensor, nn

from zoo.kernels.table import KernelChoice, Kernels
from zoo.models.batch import Batch
from zoo.models.config import Config
from zoo.models.config.family import Family, hub_ids, register
from zoo.models.layers.attention import AttentionBranch, Norms
from zoo.models.layers.branch import add_residual
from zoo.models.layers.decoder import Decoder
from zoo.models.layers.feed_forward import add_feed_forward, feed_forward
from zoo.models.layers.linear import Linear, project
from zoo.models.layers.norms import RMSNorm
from zoo.models.layers.weights import Role
from zoo.models.network import Network


class Attention(AttentionBranch):
    takes_norm = True

    def __init__(self, config: Config, kernels: Kernels, index: int, qk_norm: bool, qkv_bias: bool) -> None:
        super().__init__(config, kernels, index)
        width = config.hidden_size
        q_width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        linear = partial(Linear, kernels=kernels, role=Role.ATTENTION, bias=config.attention_bias or qkv_bias)
        self.q_proj = linear(width, q_width, split=self.query_split)
        self.k_proj = linear(width, kv_width, split=self.key_split)
        self.v_proj = linear(width, kv_width, split=self.key_split, sensitivity=7)
        self.o_proj = linear(q_width, width, split=self.output_split, bias=config.attention_bias)
        self.qk_norm = qk_norm
        if qk_norm:
            self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps, kernels)
            self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps, kernels)

    def compute(self, x: Tensor, batch: Batch, residual: Tensor | None = None, norm: RMSNorm | None = None) -> Tensor:
        q, k, v = project(x, [self.q_proj, self.k_proj, self.v_proj], norm)
        return add_residual(residual, self.o_proj, self.attend(q, k, v, batch, self._norms()))

    def attention_weights(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """[heads, queries, keys] for each sequence. A hook calls this with the arguments of `forward`."""
        return self.mixing_weights(self.q_proj(x), self.k_proj(x), batch, self._norms())

    def _norms(self) -> Norms | None:
        return (self.q_norm, self.k_norm) if self.qk_norm else None


class DecoderLayer(nn.Module):
    # For quantising: a norm's weight shows which of a branch's inputs are large.
    norm_before: ClassVar = {"self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}

    def __init__(self, config: Config, kernels: Kernels, index: int, qk_norm: bool, qkv_bias: bool) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, kernels)
        self.self_attn = Attention(config, kernels, index, qk_norm, qkv_bias)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, kernels)
        self.mlp = feed_forward(config, kernels, index)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = add_residual(hidden, self.self_attn, hidden, batch, norm=self.input_layernorm)
        return add_feed_forward(hidden, self.mlp, hidden, batch, norm=self.post_attention_layernorm)


def build_decoder(config: Config, kernels: Kernels, qk_norm: bool = True, qkv_bias: bool = False) -> Decoder:
    layers = (DecoderLayer(config, kernels, index, qk_norm, qkv_bias) for index in range(config.num_hidden_layers))
    return Decoder(config, layers, RMSNorm(config.hidden_size, config.rms_norm_eps, kernels))


class Qwen3(Network):
    """Qwen3, dense or with experts. It is built with random, frozen weights; `kernels` is as in `zoo.load`.

    `network.logits(network(ids, Batch.pack([len(ids)])))` gives the logits of one sequence.
    """

    qk_norm = True
    qkv_bias = False

    def __init__(self, config: Config, kernels: KernelChoice = "auto") -> None:
        super().__init__(config, kernels)
        self.model = build_decoder(config, self.kernels, self.qk_norm, self.qkv_bias)


_SIZES = ["0.6B", "1.7B", "4B", "8B", "14B", "32B", "30B-A3B", "235B-A22B"]
_NAMES = [
    *(f"Qwen3-{size}" for size in _SIZES),
    *(f"Qwen3-{size}-{kind}-2507" for size in ("4B", "30B-A3B", "235B-A22B") for kind in ("Instruct", "Thinking")),
    *(f"Qwen3-{size}-Base" for size in ("0.6B", "1.7B", "4B", "8B", "14B", "30B-A3B")),
    *(f"Qwen3-{kind}-{size}" for kind in ("Embedding", "Reranker") for size in ("0.6B", "4B", "8B")),
    *(f"Qwen3-{size}-FP8" for size in _SIZES),
]
register(Family("qwen3", Qwen3, "Qwen3ForCausalLM", short_names=hub_ids("Qwen", _NAMES), defaults={"head_dim": 128}))
register(
    Family(
        "qwen3_moe",
        Qwen3,
        "Qwen3MoeForCausalLM",
        short_names=hub_ids("Qwen", ["Qwen3-Coder-30B-A3B", "Qwen3-Coder-480B-A35B"], "-Instruct"),
        experts="separate",
        fixed={"shared_expert_intermediate_size": 0},
    )
)
