"""A family that zoo has never heard of, made of public names alone, with its oracle and its checkpoint.

It has three unequal residual streams, a new kind of state (the id of the token before), and names of its own.
"""

import json
import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from zoo.models import (
    AttentionBranch,
    Config,
    Decoder,
    Family,
    Linear,
    Network,
    RMSNorm,
    Role,
    SlotState,
    Split,
    WeightOwner,
    add_feed_forward,
    add_residual,
    feed_forward,
    project,
)


@dataclass(frozen=True)
class Settings:
    stream_count: int = 3


class Mixer(AttentionBranch):
    def __init__(self, config, kernels, index):
        super().__init__(config, kernels, index)
        width = config.hidden_size
        q_width, kv_width = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.query = Linear(width, q_width, kernels, role=Role.ATTENTION, split=self.query_split)
        self.key = Linear(width, kv_width, kernels, role=Role.ATTENTION, split=self.key_split)
        self.value = Linear(width, kv_width, kernels, role=Role.ATTENTION, split=self.key_split)
        self.out = Linear(q_width, width, kernels, role=Role.ATTENTION, split=self.output_split)

    def compute(self, x, batch, residual=None):
        return add_residual(residual, self.out, self.attend(*project(x, [self.query, self.key, self.value]), batch))


class TokenBefore(WeightOwner):
    """An embedding of the token before each one. Row 0 stands for the start of a sequence."""

    def __init__(self, config, index):
        super().__init__()
        self.add_weight("table", (config.vocab_size + 1, config.hidden_size), split=Split.whole())
        self.last_row = SlotState("last row", index, (1,), split=Split.whole(), dtype=torch.int64)

    def forward(self, batch):
        rows, starts, parents = batch.ids + 1, batch.segments.starts.long(), batch.segments.parents.long()
        firsts = torch.where(parents < 0, self.last_row.read(batch)[:, 0], rows[starts[parents + 1] - 1])
        self.last_row.write(batch, rows[:, None])
        return F.embedding(rows.roll(1).index_copy(0, starts[:-1], firsts), self.table)


class Block(WeightOwner):
    def __init__(self, config, kernels, index):
        super().__init__()
        for name in ("read", "write"):
            self.add_weight(name, (config.settings.stream_count, config.hidden_size), split=Split.whole())
        self.before = TokenBefore(config, index)
        self.scale = RMSNorm(config.hidden_size, config.rms_norm_eps, kernels)
        self.mixer = Mixer(config, kernels, index)
        self.feed_forward = feed_forward(config, kernels, index)

    def forward(self, streams, batch):
        x = self.scale((streams * self.read).sum(1) + self.before(batch))
        x = add_feed_forward(None, self.feed_forward, add_residual(x, self.mixer, x, batch), batch)
        return streams + x[:, None] * self.write


class StreamDecoder(Decoder):
    def __init__(self, config, kernels):
        blocks = [Block(config, kernels, index) for index in range(config.num_hidden_layers)]
        super().__init__(config, blocks, RMSNorm(config.hidden_size, config.rms_norm_eps, kernels))
        self.stream_shape = config.settings.stream_count, config.hidden_size

    def to_streams(self, embeddings):
        return torch.stack([embeddings.roll(shift, 1) for shift in range(self.stream_shape[0])], dim=1)

    def from_streams(self, hidden):
        return self.norm(hidden.mean(1))


class Streams(Network):
    def __init__(self, config, kernels="auto"):
        super().__init__(config, kernels)
        self.model = StreamDecoder(config, self.kernels)


FAMILY = Family("streams", Streams, "StreamsForCausalLM", settings=Settings, landmark="layers.0.scale.weight")


def write(folder, text_config):
    settings = {"model_type": "streams", **text_config}
    shapes = {name: weight.shape for name, weight in Streams(Config.read(settings)).state_dict().items()}
    generator = torch.Generator().manual_seed(1)
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    weights = {name: x / math.sqrt(x.shape[1]) if "weight" in name and x.dim() > 1 else x for name, x in noise.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))


class Oracle:
    """The same mathematics on one whole sequence, in plain PyTorch."""

    def __init__(self, folder):
        self.weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
        self.head_dim = json.loads((folder / "config.json").read_text())["head_dim"]

    def named_parameters(self):
        return self.weights.items()

    def rotate(self, heads):
        speeds = 10_000 ** -torch.arange(0, 1, 2 / self.head_dim)
        angles = torch.arange(heads.shape[1])[:, None] * speeds
        first, second = heads.chunk(2, dim=2)
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], 2
        )

    def block(self, streams, ids, prefix):
        weights = {name.removeprefix(prefix).removesuffix(".weight"): x for name, x in self.weights.items()}
        x = (streams * weights["read"]).sum(1) + weights["before.table"][F.pad(ids[:-1] + 1, (1, 0))]
        x = F.rms_norm(x, x.shape[1:], weights["scale"], 1e-6)
        q, k, v = (
            (x @ weights[f"mixer.{name}"].T).unflatten(1, (-1, self.head_dim)).transpose(0, 1)
            for name in ("query", "key", "value")
        )
        mixed = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + mixed.transpose(0, 1).flatten(1) @ weights["mixer.out"].T
        gate, up, down = (weights[f"feed_forward.{name}_proj"].T for name in ("gate", "up", "down"))
        return streams + ((F.silu(x @ gate) * (x @ up)) @ down)[:, None] * weights["write"]

    def __call__(self, input_ids):
        (ids,) = input_ids
        embeddings = self.weights["model.embed_tokens.weight"][ids]
        streams = torch.stack([embeddings, embeddings.roll(1, 1), embeddings.roll(2, 1)], dim=1)
        for index in range(sum(name.endswith(".read") for name in self.weights)):
            streams = self.block(streams, ids, f"model.layers.{index}.")
        hidden = F.rms_norm(streams.mean(1), embeddings.shape[1:], self.weights["model.norm.weight"], 1e-6)
        return SimpleNamespace(logits=(hidden @ self.weights["lm_head.weight"].T)[None])
