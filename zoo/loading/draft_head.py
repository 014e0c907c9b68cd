"""Qwen3.5's drafting head, which is loaded when it is first asked for."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from zoo.checkpoint.assign import match_module
from zoo.checkpoint.experts import settle_layout
from zoo.checkpoint.origin import Origin
from zoo.models.config import Config
from zoo.models.families.qwen3_5_mtp import MtpHead, head_config
from zoo.models.layers.decoder import Network


@dataclass(frozen=True)
class HeadLoader:
    tensors: Mapping[str, Any]
    config: Config  # of the whole model: on a mesh, every rank has all of the head

    @classmethod
    def of(cls, origin: Origin, config: Config) -> Self | None:
        own = {name[4:]: x for name, x in origin.untouched.items() if name.startswith("mtp.")}
        return cls(own, config) if own and config.delta else None

    @torch.inference_mode(False)
    def __call__(self, network: Network) -> MtpHead:
        config, device = settle_layout(head_config(self.config), self.tensors), network.device
        stacked = device.type != "cpu" or network.kernels.choices["experts"] == "triton"
        if config.moe and config.moe.layout == "separate" and stacked:
            config = dataclasses.replace(config, moe=dataclasses.replace(config.moe, layout="fused"))
        with torch.device("meta"):
            head = MtpHead(config, network.kernels)
        for slot in match_module(head, self.tensors):
            as_stored = device.type == "cpu" and network.dtype == torch.float32
            slot.owner.hold(slot.attribute, slot.gather(device, slot.stored_dtype if as_stored else network.dtype))
        return head.eval()
