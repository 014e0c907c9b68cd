"""Qwen4 and its preview, Qwen3.8-Flash-Next: Qwen3.5's branches between several gated residual streams.

The residual stream is [T, C, H]. No block has a norm of its own: each branch reads a gated mean of the normalised
streams, and adds its output to each stream through another gate (`layers/streams.py`). Attention reads only the keys
that an indexer chooses (`layers/indexer.py`). Some blocks first add embeddings of the last few tokens, from a table
that stays in its files (`layers/ngram_table.py`).
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from torch import Tensor, nn

from zoo.errors import CheckpointError
from zoo.kernels.table import KernelChoice, Kernels
from zoo.models.batch import Batch
from zoo.models.config import Config
from zoo.models.config.family import Family, family_of, hub_ids, register
from zoo.models.families.qwen3_5 import GatedAttention, centred_norm
from zoo.models.layers.decoder import VisionLanguageModel
from zoo.models.layers.delta_net import Convolution, GatedDeltaNet
from zoo.models.layers.feed_forward import add_feed_forward, feed_forward
from zoo.models.layers.indexer import Indexer
from zoo.models.layers.linear import Linear, project
from zoo.models.layers.ngram_table import NgramTable, TableSizes
from zoo.models.layers.split import WHOLE
from zoo.models.layers.state import SlotState
from zoo.models.layers.streams import StreamDecoder, StreamGates, StreamNorm
from zoo.models.layers.weights import Role
from zoo.models.network import Network


@dataclass(frozen=True)
class Settings:
    indexer_n_heads: int
    indexer_head_dim: int
    indexer_budget: int
    indexer_compress_ratio: int
    indexer_kv_heads: int = 1
    hc_count: int = 4  # streams
    hc_lowrank: int = 320
    output_gate_type: str = "silu"  # of the delta rule
    ple_layer_ids: tuple[int, ...] = ()  # the blocks that have a table, counted from 1
    ple_embed_dim: int = 0  # 0 for the hidden size
    ple_conv_kernel_size: int = 4
    ngram_size: int = 3
    heads_per_ngram: int = 8
    ngram_vocab_size_base: int = 20_000_000
    make_ngram_vocab_size_divisible_by: int = 128
    split_ngram_parts: int = 512
    eos_token_id: tuple[int, ...] = ()

    def first(self, count: int) -> Self:
        return replace(self, ple_layer_ids=tuple(number for number in self.ple_layer_ids if number <= count))

    def check(self, config: Config) -> None:
        at_least_two = "hc_count", "ngram_size", "ple_conv_kernel_size"
        needs = {
            f"{key} of at least {least}": value >= least
            for key, value in vars(self).items()
            if isinstance(value, int) and key != "ple_embed_dim" and (least := 1 + (key in at_least_two))
        }
        ratio, heads = max(1, self.indexer_compress_ratio), max(1, (self.ngram_size - 1) * self.heads_per_ngram)
        has_table, table_width = bool(self.ple_layer_ids), self.ple_embed_dim or config.hidden_size
        needs |= {
            "indexer_kv_heads of 1": self.indexer_kv_heads == 1,
            "an indexer_budget that is a multiple of indexer_compress_ratio": self.indexer_budget % ratio == 0,
            f"an indexer_head_dim of at least the {config.rope.width} channels that turn": (
                self.indexer_head_dim >= config.rope.width
            ),
            'an output_gate_type of "sigmoid" or "silu"': self.output_gate_type in ("sigmoid", "silu"),
            "ple_layer_ids that count from 1": 0 not in self.ple_layer_ids,
            "an eos_token_id, at which n-grams end": bool(self.eos_token_id) or not has_table,
            f"a ple_embed_dim that divides among {heads} heads": table_width % heads == 0 or not has_table,
        }
        for need, is_met in needs.items():
            if not is_met:
                raise CheckpointError(f"the config of a {config.model_type} model needs {need}")


def stream_gates(config: Config, kernels: Kernels, *, writes: bool = True) -> StreamGates:
    return StreamGates(config, kernels, config.settings.hc_count, config.settings.hc_lowrank, writes=writes)


class IndexedAttention(GatedAttention):
    takes_norm = False

    def __init__(self, config: Config, kernels: Kernels, index: int) -> None:
        super().__init__(config, kernels, index)
        settings = config.settings
        self.indexer = Indexer(
            config, kernels, index, heads=settings.indexer_n_heads, dim=settings.indexer_head_dim,
            ratio=settings.indexer_compress_ratio, budget=settings.indexer_budget,
        )  # fmt: skip
        self.working_width = (self.working_width or 0) + 2 * settings.indexer_budget

    def chosen_keys(self, x: Tensor, batch: Batch) -> Tensor | None:
        return self.indexer(x, batch)


class NgramFeatures(nn.Module):
    """What the table adds to the streams: its value, as far as each stream agrees with its key, and a convolution."""

    def __init__(self, config: Config, kernels: Kernels, index: int) -> None:
        super().__init__()
        settings, hidden = config.settings, config.hidden_size
        count, width = settings.hc_count, settings.ple_embed_dim or hidden
        sizes = TableSizes(
            settings.ngram_size, settings.heads_per_ngram, width, settings.eos_token_id[0],
            settings.ngram_vocab_size_base, settings.make_ngram_vocab_size_divisible_by, settings.split_ngram_parts,
        )  # fmt: skip
        self.working_width = 10 * count * hidden
        self.ple_embedding = NgramTable(config, index, sizes, sorted({*settings.ple_layer_ids}).index(index + 1))
        self.key_proj = Linear(width, count * hidden, kernels, role=Role.OTHER, split=WHOLE)
        self.value_proj = Linear(width, hidden, kernels, role=Role.OTHER, split=WHOLE, sensitivity=4)
        self.norm_key = StreamNorm(config, kernels, count)
        self.norm_query = StreamNorm(config, kernels, count)
        self.norm_conv = StreamNorm(config, kernels, count)
        self.conv1d = Convolution(count * hidden, settings.ple_conv_kernel_size, kernels, WHOLE, settings.ngram_size)
        self.window = SlotState("n-gram window", index, (self.conv1d.reach, count * hidden), split=WHOLE)

    def forward(self, streams: Tensor, batch: Batch) -> Tensor:
        keys, value = project(self.ple_embedding(batch).to(streams.dtype), [self.key_proj, self.value_proj])
        products = self.norm_key(keys.view(streams.shape)).float() * self.norm_query(streams)
        agreement = products.sum(2, keepdim=True) / math.sqrt(streams.shape[2])
        gates = (agreement.sign() * agreement.abs().clamp(min=1e-6).sqrt()).sigmoid()
        gated = gates.to(value.dtype) * value[:, None]
        convolved = self.conv1d(self.norm_conv(gated).flatten(1), batch.segments, *self.window.for_kernel(batch))
        return gated + convolved.view(streams.shape)


class DecoderLayer(nn.Module):
    def __init__(self, config: Config, kernels: Kernels, index: int, *, has_table: bool = False) -> None:
        super().__init__()
        self.kernels = kernels
        self.ple = NgramFeatures(config, kernels, index) if has_table else None
        self.attn_hyper_connection = stream_gates(config, kernels)
        self.linear = config.delta is not None and index in config.delta.layers
        if config.delta and self.linear:
            self.linear_attn = GatedDeltaNet(config, config.delta, kernels, index, config.settings.output_gate_type)
        else:
            self.self_attn = IndexedAttention(config, kernels, index)
        self.mlp_hyper_connection = stream_gates(config, kernels)
        self.mlp = feed_forward(config, kernels, index)

    def forward(self, streams: Tensor, batch: Batch) -> Tensor:
        if self.ple is not None:
            streams = streams + self.ple(streams, batch)
        x, gates = self.attn_hyper_connection(streams)
        mixed = (self.linear_attn if self.linear else self.self_attn)(x, batch)
        streams = self.kernels.write_streams(streams, mixed.to(streams.dtype), gates)
        x, gates = self.mlp_hyper_connection(streams)
        return self.kernels.write_streams(streams, add_feed_forward(None, self.mlp, x, batch).to(streams.dtype), gates)


class Qwen4(Network):
    """Called like `Qwen3_5`. Between its blocks, hidden states are [T, streams, H]."""

    def __init__(self, config: Config, kernels: KernelChoice = "auto") -> None:
        super().__init__(config, kernels)
        settings = config.settings
        layers = (
            DecoderLayer(config, self.kernels, index, has_table=index + 1 in settings.ple_layer_ids)
            for index in range(config.num_hidden_layers)
        )
        decoder = StreamDecoder(config, layers, settings.hc_count, stream_gates(config, self.kernels, writes=False))
        is_multimodal = family_of(config.model_type).vision
        self.model = VisionLanguageModel(config, self.kernels, decoder) if is_multimodal else decoder


class MtpHead(nn.Module):
    """The draft head: from the streams after token i and the embedding of token i + 1, streams that predict i + 2."""

    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__()
        width = config.hidden_size
        self.pre_fc_norm_embedding = centred_norm(width, config, kernels)
        self.pre_fc_norm_hidden = StreamNorm(config, kernels, config.settings.hc_count)
        self.fc_embedding = Linear(width, width, kernels, role=Role.OTHER)
        self.fc_hidden = Linear(width, width, kernels, role=Role.OTHER)
        self.layers = nn.ModuleList([DecoderLayer(config, kernels, 0)])
        self.hyper_connection_mixer = stream_gates(config, kernels, writes=False)

    def forward(self, embeddings: Tensor, streams: Tensor, batch: Batch) -> Tensor:
        """`streams` are those after the model's last block, or this head's own output. Row i has position i."""
        embedded = self.fc_embedding(self.pre_fc_norm_embedding(embeddings[:, 0]))
        projected = self.fc_hidden(self.pre_fc_norm_hidden(streams).flatten(0, 1)).view(streams.shape)
        return self.layers[0](projected + embedded[:, None], batch)

    def from_streams(self, streams: Tensor) -> Tensor:
        return self.hyper_connection_mixer(streams)[0]


_DEFAULTS = {"head_dim": 256, "mrope_section": (11, 11, 10), "norm_topk_prob": True}
_INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_family = partial(
    Family,
    network=Qwen4,
    settings=Settings,
    fixed={"decoder_sparse_step": 1, "mlp_only_layers": ()},
    delta_rule=True,
    attention_type="indexed_attention",
    landmark="layers.0.attn_hyper_connection.hc_norm.weight",
    decoder_parts=("embed_tokens", "layers", "hyper_connection_mixer"),
    tokenizer_class="Qwen3_5Tokenizer",
    draft_head=MtpHead,
)
_preview = partial(_family, defaults=_DEFAULTS, experts="fused", tokenizer_is_misnamed=True)
_moe = partial(_family, defaults={**_DEFAULTS, **_INDEXER, "indexer_n_heads": 4}, experts="fused")
_dense = partial(_family, defaults={**_DEFAULTS, **_INDEXER, "indexer_n_heads": 16}, fixed={"ple_layer_ids": ()})
_TOWER = (r"visual\.",)  # transformers can leave it in a checkpoint of the text alone.
_NAMES = hub_ids("Qwen", ["Qwen3.8-Flash-Next"])
register(_preview("qwen4_exp", architecture="Qwen4ExpForConditionalGeneration", vision=True, short_names=_NAMES))
register(_preview("qwen4_exp_text", architecture="Qwen4ExpForCausalLM", ignored_tensors=_TOWER))
register(_moe("qwen4_moe", architecture="Qwen4MoeForConditionalGeneration", vision=True))
register(_moe("qwen4_moe_text", architecture="Qwen4MoeForCausalLM", ignored_tensors=_TOWER))
register(_dense("qwen4", architecture="Qwen4ForConditionalGeneration", vision=True))
register(_dense("qwen4_text", architecture="Qwen4ForCausalLM", ignored_tensors=_TOWER))
