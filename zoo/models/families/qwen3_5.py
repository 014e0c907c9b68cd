"""Qwen3.5 and Qwen3.6: three blocks of the gated delta rule to each block of gated attention, dense or with experts.

A delta block keeps a state of fixed size where attention keeps every key. Norms are zero-centred, only a quarter of
each attention head is rotated, and the vision tower is Qwen3-VL's without deepstack.
"""

from torch import Tensor, nn

from zoo.kernels.table import KernelChoice, Kernels
from zoo.models.batch import Batch
from zoo.models.config import Config, DeltaConfig
from zoo.models.layers.attend import attend, attention_weights
from zoo.models.layers.decoder import Decoder, Network, VisionLanguageModel
from zoo.models.layers.feed_forward import feed, feed_forward
from zoo.models.layers.rope import Rope
from zoo.models.layers.weights import Convolution, Linear, RMSNorm, WeightOwner, ZeroCenteredRMSNorm, add, project


class GatedAttention(nn.Module):
    def __init__(self, config: Config, kernels: Kernels, rope: Rope, index: int) -> None:
        super().__init__()
        self.kernels, self.rope, self.index, self.head_dim = kernels, rope, index, config.head_dim
        width, kv_width = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.q_proj = Linear(config.hidden_size, 2 * width, kernels, config.attention_bias)  # Each head, then its gate.
        self.k_proj = Linear(config.hidden_size, kv_width, kernels, config.attention_bias)
        self.v_proj = Linear(config.hidden_size, kv_width, kernels, config.attention_bias)
        self.o_proj = Linear(width, config.hidden_size, kernels, config.attention_bias)
        self.q_norm = ZeroCenteredRMSNorm(config.head_dim, config.rms_norm_eps, kernels)
        self.k_norm = ZeroCenteredRMSNorm(config.head_dim, config.rms_norm_eps, kernels)

    def forward(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        q, k, v = project(x, [self.q_proj, self.k_proj, self.v_proj], self.kernels)
        q, gate = q.view(x.shape[0], -1, 2, self.head_dim).unbind(2)
        k, v = (part.view(x.shape[0], -1, self.head_dim) for part in (k, v))
        mixed = attend(q, k, v, (self.q_norm, self.k_norm), self.rope, batch, self.index, self.kernels)
        return add(residual, self.o_proj, self.kernels.output_gate(mixed, gate).flatten(1))

    def attention_weights(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """[heads, queries, keys] for each sequence. A hook calls this with the arguments of `forward`."""
        q = self.q_proj(x).view(x.shape[0], -1, 2, self.head_dim)[:, :, 0]
        k = self.k_proj(x).view(x.shape[0], -1, self.head_dim)
        return attention_weights(q, k, (self.q_norm, self.k_norm), self.rope, batch, self.kernels)


class GatedDeltaNet(WeightOwner):
    A_log: nn.Parameter
    dt_bias: nn.Parameter

    def __init__(self, config: Config, delta: DeltaConfig, kernels: Kernels, index: int) -> None:
        super().__init__()
        self.delta, self.kernels, self.index = delta, kernels, index
        heads, key_width = delta.num_value_heads, delta.num_key_heads * delta.key_head_dim
        self.widths = [key_width, key_width, heads * delta.value_head_dim]
        self.in_proj_qkv = Linear(config.hidden_size, delta.conv_channels, kernels)
        self.in_proj_z = Linear(config.hidden_size, self.widths[2], kernels)
        self.in_proj_b = Linear(config.hidden_size, heads, kernels)
        self.in_proj_a = Linear(config.hidden_size, heads, kernels)
        self.conv1d = Convolution(delta.conv_channels, delta.conv_kernel_dim, kernels)
        self.own(A_log=(heads,), dt_bias=(heads,))
        self.norm = RMSNorm(delta.value_head_dim, config.rms_norm_eps, kernels)
        self.out_proj = Linear(self.widths[2], config.hidden_size, kernels)

    def fill(self, name: str, parameter: Tensor, std: float) -> None:
        """Memories from about one token to about a thousand."""
        parameter.uniform_(*(0, 2.77) if name == "A_log" else (-6.9, -2.3))

    def forward(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        tokens, key_dim, value_dim = x.shape[0], self.delta.key_head_dim, self.delta.value_head_dim
        window, state = batch.stored.states[self.index] if batch.stored else (None, None)
        windows, snapshots = (
            batch.stored.snapshots[self.index] if batch.stored and batch.stored.snapshots else (None, None)
        )
        qkv, z, b, a = project(x, [self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a], self.kernels)
        q, k, v = self.conv1d(qkv, batch.segments, window, windows).split_with_sizes(self.widths, dim=1)
        q, k, v = q.view(tokens, -1, key_dim), k.view(tokens, -1, key_dim), v.view(tokens, -1, value_dim)
        mixed = self.kernels.delta_rule(
            q, k, v, a, b, batch.segments, A_log=self.A_log, dt_bias=self.dt_bias, states=state, snapshots=snapshots
        )
        gated = self.norm(mixed.reshape(-1, value_dim), z.reshape(-1, value_dim))
        return add(residual, self.out_proj, gated.view(tokens, -1))


class DecoderLayer(nn.Module):
    def __init__(self, config: Config, kernels: Kernels, rope: Rope, index: int) -> None:
        super().__init__()
        self.input_layernorm = ZeroCenteredRMSNorm(config.hidden_size, config.rms_norm_eps, kernels)
        self.linear = config.delta is not None and index in config.delta.layers
        if config.delta and self.linear:
            self.linear_attn = GatedDeltaNet(config, config.delta, kernels, index)
        else:
            self.self_attn = GatedAttention(config, kernels, rope, index)
        self.post_attention_layernorm = ZeroCenteredRMSNorm(config.hidden_size, config.rms_norm_eps, kernels)
        self.mlp = feed_forward(config, kernels, index)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = add(hidden, self.linear_attn if self.linear else self.self_attn, self.input_layernorm(hidden), batch)
        return feed(hidden, self.mlp, self.post_attention_layernorm(hidden), batch)


class Qwen3_5(Network):
    """Called like `Qwen3`, and with a tower like `Qwen3VL`."""

    def __init__(self, config: Config, kernels: KernelChoice = "auto") -> None:
        super().__init__(config, kernels)
        rope = Rope(config.rope)
        layers = (DecoderLayer(config, self.kernels, rope, index) for index in range(config.num_hidden_layers))
        decoder = Decoder(config, layers, ZeroCenteredRMSNorm(config.hidden_size, config.rms_norm_eps, self.kernels))
        text_only = config.model_type.endswith("_text")
        self.model = decoder if text_only else VisionLanguageModel(config, self.kernels, decoder)
