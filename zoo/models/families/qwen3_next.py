"""Qwen3-Next: the decoder of Qwen3.5-MoE, whose delta rule has two projections of its input in place of four."""

import functools

import torch
from torch import Tensor

from zoo.kernels.table import Kernels
from zoo.models.config import Config, DeltaConfig
from zoo.models.config.family import Family, hub_ids, register
from zoo.models.families.qwen3_5 import MtpHead, Qwen3_5
from zoo.models.layers.delta_net import GatedDeltaNet
from zoo.models.layers.linear import Linear, project
from zoo.models.layers.norms import RMSNorm
from zoo.models.layers.split import Split
from zoo.models.layers.weights import Role


class InterleavedDeltaNet(GatedDeltaNet):
    """Each key head's q, k, v and z lie together in one output, and its b and a in the other."""

    def add_input_projections(self, config: Config, delta: DeltaConfig, kernels: Kernels) -> None:
        split = Split.by_outputs(delta.num_key_heads, "key heads of the delta rule")
        linear = functools.partial(Linear, config.hidden_size, kernels=kernels, role=Role.DELTA_RULE, split=split)
        self.in_proj_qkvz = linear(delta.conv_channels + delta.num_value_heads * delta.value_head_dim, sensitivity=11)
        self.in_proj_ba = linear(2 * delta.num_value_heads, precise=True)

    def project_input(self, x: Tensor, norm: RMSNorm | None) -> list[Tensor]:
        qkvz, ba = project(x, [self.in_proj_qkvz, self.in_proj_ba], norm)
        delta, group = self.delta, self.delta.num_value_heads // self.delta.num_key_heads
        q, k, v, z = _parts(qkvz, [delta.key_head_dim] * 2 + [group * delta.value_head_dim] * 2)
        return [torch.cat([q, k, v], dim=1), z, *_parts(ba, [group, group])]


def _parts(x: Tensor, widths: list[int]) -> list[Tensor]:
    """Each key head has a run of each of these widths. Returns each kind for all heads."""
    return [part.flatten(1) for part in x.view(x.shape[0], -1, sum(widths)).split(widths, dim=2)]


class Qwen3Next(Qwen3_5):
    """Qwen3-Next, called like `Qwen3`."""

    delta_net = InterleavedDeltaNet


_MODELS = ["Qwen3-Next-80B-A3B-Instruct", "Qwen3-Next-80B-A3B-Thinking", "Qwen3-Coder-Next"]
_NAMES = hub_ids("Qwen", ["Qwen3-Next-80B-A3B"], "-Instruct") | hub_ids("Qwen", _MODELS[1:])
register(
    Family(
        "qwen3_next",
        Qwen3Next,
        "Qwen3NextForCausalLM",
        short_names=_NAMES | hub_ids("Qwen", [f"{name}-FP8" for name in _MODELS]),
        defaults={"head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": True},
        experts="separate",
        delta_rule=True,
        draft_head=MtpHead,
    )
)
