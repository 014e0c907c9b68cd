"""A family's draft head, which is loaded when it is first asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from zoo.checkpoint.assign import match_module
from zoo.checkpoint.experts import settle_layout
from zoo.loading.plan import with_fused_experts
from zoo.models.config import Config
from zoo.models.config.family import family_of
from zoo.models.layers.weights import set_weight
from zoo.models.network import Network


def draft_head_config(config: Config) -> Config:
    """One block, of attention."""
    moe = config.moe and replace(config.moe, layers=frozenset([0]))
    return replace(config, num_hidden_layers=1, delta=None, vision=None, moe=moe)


@dataclass(frozen=True)
class DraftHeadLoader:
    """On a mesh, every rank loads all of the head."""

    kind: type
    config: Config
    tensors: Mapping[str, Any]

    @classmethod
    def of(cls, unused_tensors: Mapping[str, Any], config: Config) -> Self | None:
        tensors = {name.removeprefix("mtp."): x for name, x in unused_tensors.items() if name.startswith("mtp.")}
        kind = family_of(config.model_type).draft_head
        return cls(kind, draft_head_config(config), tensors) if tensors and kind else None

    @torch.inference_mode(False)
    def __call__(self, network: Network) -> nn.Module:
        config, device = settle_layout(self.config, self.tensors), network.device
        needs_stack = device.type != "cpu" or network.kernels.choices["experts"] == "triton"
        if config.moe and config.moe.layout == "separate" and needs_stack:
            config = with_fused_experts(config)
        with torch.device("meta"):
            head = self.kind(config, network.kernels)
        as_stored = device.type == "cpu" and network.dtype == torch.float32
        for assignment in match_module(head, self.tensors):
            weight = assignment.gather(device, assignment.stored_dtype if as_stored else network.dtype)
            set_weight(assignment.owner, assignment.attribute, weight)
        return head.eval()
