"""What all of a model's methods work with."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from zoo.cache.handle import Cache
from zoo.checkpoint.origin import Origin
from zoo.engine.admission import Admission
from zoo.engine.driver import Driver
from zoo.inputs.processor import Processor
from zoo.lora.adapter import Adapter
from zoo.model.runtime import Runtime
from zoo.models.config import Config
from zoo.models.network import Network
from zoo.saving.saver import Saver


class ModelBase(nn.Module):
    """The network with its processor and its runtime. Every call goes through `network`, which may be replaced."""

    def __init__(
        self, network: Network, admission: Admission, runtime: Runtime, origin: Origin, adapter: Adapter | None = None
    ) -> None:
        super().__init__()
        self.network = network
        self.processor = Processor(admission.reader)
        self._reader = admission.reader
        self._admission = admission
        self._runtime = runtime
        self._saver = Saver(network, origin)
        self._adapter = adapter
        self._ddp_ignores_frozen_weights = False
        if adapter and not runtime.room.limited:  # A streamed model is never saved.
            self._saver.watch_base(as_stored=True)

    @property
    def config(self) -> Config:
        """The sizes of the whole model, also on a mesh."""
        return self.network.config

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        return self.network.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the activations. On a CPU the weights may be narrower."""
        return self.network.dtype

    @property
    def layers(self) -> nn.ModuleList:
        """The blocks. Each is called as `(hidden, batch)` and returns the residual stream, packed as [T, H]."""
        return self.network.decoder.layers

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """No buffer ever changes, and DDP would otherwise broadcast all quantised weights in every step."""
        weights = self.named_parameters(remove_duplicate=False) if self._ddp_ignores_frozen_weights else ()
        return [name for name, _ in self.named_buffers()] + [name for name, x in weights if not x.requires_grad]

    @property
    def _driver(self) -> Driver:
        return self._runtime.driver(self.network)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.device, self.dtype
        if self._runtime.room.limited:
            moved = fn(self.network.decoder.embed_tokens.activations)
            if (moved.device, moved.dtype) != before:
                cure = "a streamed model cannot be moved or cast, so give device= and dtype= to zoo.load"
                self._runtime.room.refuse_if_limited("model.to", cure)
            return self
        super()._apply(fn, recurse)
        if (self.device, self.dtype) != before:
            self._runtime.drop_driver()
        self._runtime.expect_change()
        return self

    def get_input_embeddings(self) -> nn.Module:
        """The token embedding."""
        return self.network.decoder.embed_tokens

    def new_cache(self) -> Cache:
        """An empty cache, for `model(ids, cache=cache)`."""
        return Cache(self._runtime.pool(self.network))

    def clear_prefix_cache(self) -> None:
        """Forget what generation has kept of earlier prompts. Changes of weights, adapters and hooks do so already."""
        self._runtime.forget()
