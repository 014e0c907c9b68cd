"""Qwen3.5's drafting head: from hidden state i and the embedding of token i + 1, a state that predicts token i + 2."""

import dataclasses

import torch
from torch import Tensor, nn

from zoo.kernels.table import Kernels
from zoo.models.batch import Batch
from zoo.models.config import Config
from zoo.models.families.qwen3_5 import DecoderLayer
from zoo.models.layers.rope import Rope
from zoo.models.layers.weights import Linear, ZeroCenteredRMSNorm


def head_config(config: Config) -> Config:
    """One block of full attention."""
    moe = config.moe and dataclasses.replace(config.moe, layers=frozenset([0]))
    return dataclasses.replace(config, num_hidden_layers=1, delta=None, vision=None, moe=moe)


class MtpHead(nn.Module):
    """The published `mtp.*` tensors. It has its own cache, and shares the model's embedding and output head."""

    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.pre_fc_norm_embedding = ZeroCenteredRMSNorm(width, config.rms_norm_eps, kernels)
        self.pre_fc_norm_hidden = ZeroCenteredRMSNorm(width, config.rms_norm_eps, kernels)
        self.fc = Linear(2 * width, width, kernels)
        self.layers = nn.ModuleList([DecoderLayer(config, kernels, Rope(config.rope), 0)])
        self.norm = ZeroCenteredRMSNorm(width, config.rms_norm_eps, kernels)

    def forward(self, embeddings: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        """`hidden` is from after the model's final norm, or this head's own output. Row i has position i."""
        joined = torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)], dim=1)
        return self.norm(self.layers[0](self.fc(joined), batch))
