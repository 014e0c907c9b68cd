"""Saving a model and its adapter, and knowing which stored model its base weights still are."""

import dataclasses
import warnings
from pathlib import Path

import torch

from zoo.checkpoint import saving
from zoo.checkpoint.origin import Origin
from zoo.checkpoint.peft_writer import write_adapter
from zoo.models.layers.decoder import Network
from zoo.transforms.adapter import Adapter


def _edits(network: Network) -> dict[str, int]:
    return {name: own._version for name, own in network.named_parameters() if not own.is_inference()}


class Keeper:
    def __init__(self, network: Network, origin: Origin) -> None:
        self._network, self._origin, self._stored = network, origin, _edits(network)

    def forget_base(self) -> None:
        self._origin = dataclasses.replace(self._origin, name=None, revision=None)

    def save(self, adapter: Adapter | None, target: Path, dtype: torch.dtype | None) -> None:
        saving.save(self._network, adapter, self._origin, target, dtype)
        if adapter is None and dtype is None:
            self._origin = dataclasses.replace(self._origin, name=str(target), revision=None, folder=target, whole=True)
            self._stored = _edits(self._network)
        elif adapter and target == self._origin.folder:
            self.forget_base()
            warnings.warn(f"{target} now includes the adapter, so do not load the adapter onto it again", stacklevel=4)

    def save_adapter(self, adapter: Adapter, target: Path) -> None:
        base = {name: count for name, count in _edits(self._network).items() if ".adapter." not in name}
        changed = [
            name
            for name, count in base.items()
            if count > self._stored.get(name, count) and name not in adapter.originals
        ]
        if changed:
            warnings.warn(
                f"{changed[0]} has changed and is no part of the adapter, which will name no base; "
                "use save(), or modules_to_save",
                stacklevel=4,
            )
        write_adapter(adapter, Origin() if changed else self._origin, target)
