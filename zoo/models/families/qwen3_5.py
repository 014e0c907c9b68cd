"""Qwen3.5 and Qwen3.6: three blocks of the gated delta rule to each block of gated attention, dense or with experts.

A delta block keeps a state of fixed size where attention keeps every key. Norms are zero-centred, only a quarter of
each attention head is rotated, and the vision tower is Qwen3-VL's without deepstack.
"""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from zoo.kernels.table import KernelChoice, Kernels
from zoo.models.batch import Batch
from zoo.models.config import Config
from zoo.models.config.family import Family, family_of, hub_ids, register
from zoo.models.layers.attention import AttentionBranch
from zoo.models.layers.branch import add_residual
from zoo.models.layers.decoder import Decoder, VisionLanguageModel
from zoo.models.layers.delta_net import GatedDeltaNet
from zoo.models.layers.feed_forward import add_feed_forward, feed_forward
from zoo.models.layers.linear import Linear, project
from zoo.models.layers.norms import RMSNorm
from zoo.models.layers.weights import Role
from zoo.models.network import Network


def centred_norm(width: int, config: Config, kernels: Kernels) -> RMSNorm:
    return RMSNorm(width, config.rms_norm_eps, kernels, zero_centered=True)


class GatedAttention(AttentionBranch):
    takes_norm = True

    def __init__(self, config: Config, kernels: Kernels, index: int) -> None:
        super().__init__(config, kernels, index)
        width = config.hidden_size
        q_width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        linear = partial(Linear, kernels=kernels, role=Role.ATTENTION, bias=config.attention_bias)
        self.q_proj = linear(width, 2 * q_width, split=self.query_split)  # Each head is followed by its gate.
        self.k_proj = linear(width, kv_width, split=self.key_split)
        self.v_proj = linear(width, kv_width, split=self.key_split, sensitivity=7)
        self.o_proj = linear(q_width, width, split=self.output_split)
        self.q_norm = centred_norm(config.head_dim, config, kernels)
        self.k_norm = centred_norm(config.head_dim, config, kernels)

    def compute(self, x: Tensor, batch: Batch, residual: Tensor | None = None, norm: RMSNorm | None = None) -> Tensor:
        q, k, v = project(x, [self.q_proj, self.k_proj, self.v_proj], norm)
        q, gate = q.view(x.shape[0], -1, 2, self.head_dim).unbind(2)
        mixed = self.attend(q, k, v, batch, (self.q_norm, self.k_norm), self.chosen_keys(x, batch)).view(gate.shape)
        return add_residual(residual, self.o_proj, self.kernels.output_gate(mixed, gate).flatten(1))

    def attention_weights(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """[heads, queries, keys] for each sequence. A hook calls this with the arguments of `forward`."""
        q = self.q_proj(x).view(x.shape[0], -1, 2, self.head_dim)[:, :, 0]
        return self.mixing_weights(q, self.k_proj(x), batch, (self.q_norm, self.k_norm), self.chosen_keys(x, batch))

    def chosen_keys(self, x: Tensor, batch: Batch) -> Tensor | None:
        """The slots that each query reads, or None for all that precede it."""
        return None


class DecoderLayer(nn.Module):
    # For quantising: a norm's weight shows which of a branch's inputs are large.
    norm_before: ClassVar = {
        "linear_attn": "input_layernorm",
        "self_attn": "input_layernorm",
        "mlp": "post_attention_layernorm",
    }

    def __init__(
        self, config: Config, kernels: Kernels, index: int, delta_net: type[GatedDeltaNet] = GatedDeltaNet
    ) -> None:
        super().__init__()
        self.input_layernorm = centred_norm(config.hidden_size, config, kernels)
        self.linear = config.delta is not None and index in config.delta.layers
        if config.delta and self.linear:
            self.linear_attn = delta_net(config, config.delta, kernels, index)
        else:
            self.self_attn = GatedAttention(config, kernels, index)
        self.post_attention_layernorm = centred_norm(config.hidden_size, config, kernels)
        self.mlp = feed_forward(config, kernels, index)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        mixer = self.linear_attn if self.linear else self.self_attn
        hidden = add_residual(hidden, mixer, hidden, batch, norm=self.input_layernorm)
        return add_feed_forward(hidden, self.mlp, hidden, batch, norm=self.post_attention_layernorm)


class Qwen3_5(Network):
    """Called like `Qwen3`, and with a tower like `Qwen3VL`."""

    delta_net = GatedDeltaNet

    def __init__(self, config: Config, kernels: KernelChoice = "auto") -> None:
        super().__init__(config, kernels)
        layers = (
            DecoderLayer(config, self.kernels, index, self.delta_net) for index in range(config.num_hidden_layers)
        )
        decoder = Decoder(config, layers, centred_norm(config.hidden_size, config, self.kernels))
        is_multimodal = family_of(config.model_type).vision
        self.model = VisionLanguageModel(config, self.kernels, decoder) if is_multimodal else decoder


class MtpHead(nn.Module):
    """The draft head: from hidden state i and the embedding of token i + 1, a state that predicts token i + 2.

    It has its own cache, and shares the model's embedding and output head. Its config has one block of attention.
    """

    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__()
        width = config.hidden_size
        self.pre_fc_norm_embedding = centred_norm(width, config, kernels)
        self.pre_fc_norm_hidden = centred_norm(width, config, kernels)
        self.fc = Linear(2 * width, width, kernels, role=Role.OTHER)
        self.layers = nn.ModuleList([DecoderLayer(config, kernels, 0)])
        self.norm = centred_norm(width, config, kernels)

    def forward(self, embeddings: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        """`hidden` is from after the model's final norm, or this head's own output. Row i has position i."""
        joined = torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)], dim=1)
        return self.norm(self.layers[0](self.fc(joined), batch))


_NAMES = [
    *(f"Qwen3.5-{size}" for size in ("0.8B", "2B", "4B", "9B", "27B", "35B-A3B", "122B-A10B", "397B-A17B")),
    *("Qwen3.6-35B-A3B", "Qwen3.5-27B-FP8", "Qwen3.5-35B-A3B-FP8"),
]
_family = partial(
    Family,
    network=Qwen3_5,
    defaults={"head_dim": 256, "mrope_section": (11, 11, 10), "partial_rotary_factor": 0.25},
    fixed={"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": ()},
    delta_rule=True,
    tokenizer_class="Qwen3_5Tokenizer",
    tokenizer_is_misnamed=True,  # It was published with the name of Qwen2's class.
    draft_head=MtpHead,
)
_multimodal = partial(_family, vision=True)
_text_only = partial(_family, ignored_tensors=(r"visual\.",))  # transformers can leave the tower in such a checkpoint.
register(_multimodal("qwen3_5", architecture="Qwen3_5ForConditionalGeneration", short_names=hub_ids("Qwen", _NAMES)))
register(_multimodal("qwen3_5_moe", architecture="Qwen3_5MoeForConditionalGeneration", experts="fused"))
register(_text_only("qwen3_5_text", architecture="Qwen3_5ForCausalLM", tokenizer_is_misnamed=False))
register(_text_only("qwen3_5_moe_text", architecture="Qwen3_5MoeForCausalLM", experts="fused"))
