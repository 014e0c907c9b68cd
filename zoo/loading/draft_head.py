"""A family's draft head, which is loaded when it is first asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from zoo.checkpoint.assign import match_module
from zoo.checkpoint.assignment import Destination
from zoo.checkpoint.experts import layout_for_one_launch, settle_layout
from zoo.loading.fill import place_experts_on_host
from zoo.models.config import Config
from zoo.models.config.family import family_of
from zoo.models.layers.weights import Role, set_weight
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
    experts_on_host: bool

    @classmethod
    def of(cls, unused_tensors: Mapping[str, Any], config: Config, experts_on_host: bool) -> Self | None:
        tensors = {name.removeprefix("mtp."): x for name, x in unused_tensors.items() if name.startswith("mtp.")}
        kind = family_of(config.model_type).draft_head
        return cls(kind, draft_head_config(config), tensors, experts_on_host) if tensors and kind else None

    @torch.inference_mode(False)
    def __call__(self, network: Network) -> nn.Module:
        config, device = settle_layout(self.config, self.tensors), network.device
        needs_stack = device.type != "cpu" or network.kernels.choices["experts"] == "triton"
        if config.moe and config.moe.layout == "separate" and needs_stack and not self.experts_on_host:
            config = replace(config, moe=replace(config.moe, layout=layout_for_one_launch(self.tensors)))
        with torch.device("meta"):
            head = self.kind(config, network.kernels)
        for assignment in match_module(head, self.tensors):
            is_on_host = self.experts_on_host and assignment.declaration.role == Role.EXPERTS
            as_stored = is_on_host or (device.type == "cpu" and network.dtype == torch.float32)
            destination = Destination(torch.device("cpu") if is_on_host else device)
            weight = assignment.gather(destination, assignment.stored_dtype if as_stored else network.dtype)
            set_weight(assignment.owner, assignment.attribute, weight)
        if self.experts_on_host:
            place_experts_on_host(head)
        return head.eval()
