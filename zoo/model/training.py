"""A model's methods for training and saving."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch

from zoo.checkpoint.staging import folder_to_write
from zoo.devices import parse_dtype
from zoo.errors import InputError, ZooError
from zoo.hub.locate import Source
from zoo.lora.adapter import Adapter
from zoo.lora.targets import add_lora
from zoo.lora.terms import Term
from zoo.model.base import ModelBase
from zoo.parallel.mesh import refuse_under_fsdp
from zoo.saving.gathering import write_whole
from zoo.saving.quantized import quantized_weights


class Training(ModelBase):
    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: Mapping[str, Any] | None = None) -> None:
        """Keep only each block's input for the backward pass, which runs the block again. The tower's blocks too."""
        if set(gradient_checkpointing_kwargs or ()) - {"use_reentrant"}:  # Either form gives the same gradients.
            raise InputError("gradient_checkpointing_enable takes none of torch's options but use_reentrant")
        self.network.set_checkpointing(True)

    def activation_checkpointing_enable(
        self,
        activation_checkpointing_kwargs: Mapping[str, Any] | None = None,
        every_n_layers: int = 1,
        offload: bool = False,
    ) -> None:
        """`gradient_checkpointing_enable`, under the name that transformers' Trainer calls."""
        if every_n_layers != 1 or offload:
            raise InputError(
                "checkpointing takes every block and offloads nothing; leave out every_n_layers and offload"
            )
        self.gradient_checkpointing_enable(activation_checkpointing_kwargs)

    @property
    def accepts_loss_kwargs(self) -> bool:
        """True: `forward` takes `num_items_in_batch`. Trainer asks this first, and is then taught to save the model."""
        if "transformers.trainer" in sys.modules:
            importlib.import_module("zoo.integrations.trainer").adapt()  # It lies above this package.
        return True

    @property
    def loss_type(self) -> str:
        """transformers' name for the loss, from which its Trainer knows whether the labels are shifted."""
        return "ForSequenceClassification" if self.config.classifier else "ForCausalLM"

    def gradient_checkpointing_disable(self) -> None:
        """Keep every activation again."""
        self.network.set_checkpointing(False)

    def add_lora(
        self,
        rank: int = 16,
        alpha: float | None = None,
        dropout: float = 0.0,
        targets: str | Sequence[str] | None = None,
        *,
        use_rslora: bool = False,
        rank_pattern: Mapping[str, int] | None = None,
        alpha_pattern: Mapping[str, float] | None = None,
        modules_to_save: Sequence[str] | None = None,
    ) -> Self:
        """Add a trainable adapter that changes nothing yet, and freeze the rest.

        alpha: twice the rank by default. dropout: acts after `model.train()`.
        targets: "attention", "delta_rule" and "feed_forward" (the default), "experts", "vision", or the ends of layers'
            names, such as "q_proj". The other keywords are peft's.
        """
        self._runtime.room.refuse_if_limited("add_lora")
        refuse_under_fsdp(self.network, "add_lora", "call it before fully_shard")
        if self._runtime.ranks:
            raise InputError("add_lora cannot be combined with mesh; train an adapter under FSDP2")
        if self._current_adapter():
            raise InputError("the model has an adapter; train that with unfreeze_adapter(), or merge_adapter() first")
        self._saver.watch_base(as_stored=False)
        self._adapter = add_lora(
            self._saver.network, rank, alpha, dropout, targets, use_rslora, rank_pattern, alpha_pattern, modules_to_save
        )
        self._runtime.expect_change()
        return self

    def unfreeze_adapter(self) -> Self:
        """Make a loaded adapter trainable."""
        self._runtime.room.refuse_if_limited("unfreeze_adapter")
        for parameter in self._require_adapter("unfreeze_adapter").parameters():
            parameter.requires_grad_()
        return self

    def disable_adapter(self) -> contextlib.AbstractContextManager[None]:
        """Within `with`, this is the base model. A cache keeps what it read with or without the adapter."""
        adapter = self._current_adapter()
        if adapter and adapter.originals:
            refuse_under_fsdp(self.network, "disable_adapter with modules_to_save", "load the base a second time")
        return adapter.disabled(self._runtime.expect_change) if adapter else contextlib.nullcontext()

    def merge_adapter(self) -> Self:
        """Add the adapter into the weights, each rounded to its own dtype, and remove it."""
        self._runtime.room.refuse_if_limited("merge_adapter")
        refuse_under_fsdp(self.network, "merge_adapter", "save() writes the merged weights")
        self._require_adapter("merge_adapter").merge()
        self._adapter = None
        self._runtime.expect_change()
        self._saver.forget_base()
        return self

    def save_adapter(self, folder: Source) -> None:
        """Write the adapter in peft's format. Under FSDP2, every rank calls this."""
        adapter = self._require_adapter("save_adapter")
        write = partial(self._saver.save_adapter, adapter, folder_to_write(folder))
        write_whole(self, self.network, None, adapter.parameters, write)

    def save(self, folder: Source, *, dtype: torch.dtype | str | None = None) -> None:
        """Write a checkpoint that transformers loads too, with any adapter merged in. The model stays as it is.

        Weights keep their dtypes unless `dtype` is given. Quantised ones keep their codes, and only zoo reads most
        of their layouts. `folder` may be the one that the model came from.
        On a mesh and under FSDP2, every rank calls this.
        """
        self._runtime.room.refuse_if_limited("save")
        if self._runtime.ranks and quantized_weights(self.network):
            raise InputError(
                "a quantised model cannot be saved from a mesh; load it in one process, or use `zoo quantize`"
            )
        adapter = self._current_adapter()
        if adapter is None and any(isinstance(module, Term) for module in self.network.modules()):
            raise InputError("the network has another model's adapter, which would be lost; save it from that model")
        adapter = adapter if adapter and adapter.enabled else None
        try:
            self._reader.require_pipeline_if_any()
        except ZooError as error:  # Only the files of the modules that zoo knows are kept.
            warnings.warn(f"the saved folder may be incomplete for sentence-transformers: {error}", stacklevel=2)
        write = partial(self._saver.save, adapter, folder_to_write(folder), parse_dtype(dtype, "dtype"))
        write_whole(self, self.network, self._runtime.ranks, self.network.parameters, write)

    def _current_adapter(self) -> Adapter | None:
        """The adapter on the present network. If that has been replaced, saving follows it from now on."""
        self._saver.follow(self.network)
        return self._adapter if self._adapter and self._adapter.network is self._saver.network else None

    def _require_adapter(self, action: str) -> Adapter:
        if (adapter := self._current_adapter()) is None:
            raise InputError(f"{action} needs an adapter; call add_lora, or load one with adapter=")
        if not adapter.enabled:
            raise InputError(f"{action} cannot be called within disable_adapter")
        return adapter
