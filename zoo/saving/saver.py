"""Saving a model or its adapter, and tracking which checkpoint the base weights still match."""

import dataclasses
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from zoo.checkpoint.origin import Origin
from zoo.errors import InputError
from zoo.lora.adapter import Adapter
from zoo.models.network import Network
from zoo.peft_format.writer import write_adapter
from zoo.saving import checkpoint as saving
from zoo.saving.edits import Snapshot


class Saver:
    def __init__(self, network: Network, origin: Origin) -> None:
        self.network = network
        self._origin = origin
        self._stored = Snapshot(network)

    def follow(self, network: Network) -> None:
        """Save this network from now on, unless it is the known one or a wrapper around it, as from torch.compile."""
        if self.network not in network.modules():
            self.network = network
            self._origin = Origin(folder=self._origin.folder, whole=False, files=self._origin.files)
            self._stored = Snapshot(network)

    def forget_base(self) -> None:
        """Call this when the weights no longer match their checkpoint, so that a saved adapter names no base."""
        self._origin = dataclasses.replace(self._origin, name=None, revision=None, adapter_tables={})
        self._stored.accept_replacements()

    def watch_base(self, *, as_stored: bool) -> None:
        """Call this when the model gets an adapter, so that `save_adapter` can tell whether the base has changed."""
        self._stored.take_samples(as_stored=as_stored)

    def save(
        self, adapter: Adapter | None, target: Path, dtype: torch.dtype | None,
        *, shard_bytes: int | None = None, release: Callable[[Tensor], None] | None = None,
    ) -> None:  # fmt: skip
        """`release` is for a model that is loaded only to be saved. It is given each tensor that has been written."""
        if changed := self._stored.changed_settings():
            raise InputError(
                f"{changed[0]} was changed on the layer, and a checkpoint has only the config's value; "
                "put it back, save, and then edit config.json"
            )
        saving.save(self.network, adapter, self._origin, target, dtype, shard_bytes, release or (lambda tensor: None))
        if adapter is None and dtype is None and release is None:
            self._origin = Origin(
                str(target), folder=target, files=self._origin.files, untouched=self._origin.untouched
            )
            self._stored = Snapshot(self.network)
            self.watch_base(as_stored=True)
        elif adapter and target == self._origin.folder:
            self.forget_base()
            warnings.warn(f"{target} now includes the adapter, so do not load the adapter onto it again", stacklevel=4)

    def save_adapter(self, adapter: Adapter, target: Path) -> None:
        origin = self._origin
        if edited := self._stored.edited_beside(adapter):
            warnings.warn(
                f"{edited[0]} has changed and is no part of the adapter, which will name no base; "
                "use save(), or modules_to_save",
                stacklevel=4,
            )
            origin = dataclasses.replace(origin, name=None, revision=None)
        write_adapter(adapter, origin, target)
