"""Capturing hidden states during a forward pass, padded back to [B, T, ...].

When gradients are recorded, the rest of the pass is computed from the padded tensor that the caller gets. So
`retain_grad`, hooks and `autograd.grad` work on that tensor as they do on transformers' hidden states.
"""

import dataclasses
from collections.abc import Collection

from torch import Tensor

from zoo.models.batch import Batch
from zoo.models.layers.decoder import Detour
from zoo.tasks.layers import Layer
from zoo.tasks.packing import Packing


class Copies(list[Layer]):
    """A `capture` list for internal use. The user never sees its tensors, so they may be plain copies."""


class Capture:
    """Collects the hidden states of one pass. `packing` describes the tokens that are running at the moment."""

    def __init__(self, layers: Collection[Layer], packing: Packing, unshared: Batch | None) -> None:
        """`unshared` is the batch without prefix sharing, or None if the captured tensors may be plain copies."""
        self.packing = packing
        self.padded = dict[Layer, Tensor]()
        self._layers = layers
        self._unshared = unshared
        self._after_final: Tensor | None = None

    def observe(self, layer: Layer, hidden: Tensor) -> Detour | None:
        """Captures this layer's output if it was asked for. Under autograd, reroutes the pass through the capture."""
        if layer not in self._layers:
            return None
        self.padded[layer] = self._pad(hidden.clone())  # A later hook may edit the original in place.
        if self._unshared is None or not hidden.requires_grad:
            return None
        hidden = self._repack(self.padded[layer])
        self._after_final = hidden if layer == "final" else None
        return Detour(hidden, self._unshared)

    def final(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the network's output twice: padded for the caller, and packed for the head."""
        if hidden is self._after_final and not hidden._version:  # No hook on the network has changed it.
            return self.padded["final"], hidden
        padded = self._pad(hidden)
        return padded, self._repack(padded) if hidden.requires_grad else hidden

    def _pad(self, hidden: Tensor) -> Tensor:
        return self.packing.spread(self.packing.whole(hidden))

    def _repack(self, padded: Tensor) -> Tensor:
        """Packs a padded tensor again, so that the rest of the pass is computed from it.

        Prefix sharing ends here. Each row needs its own gradient, and a prefix that ran once would get only their sum.
        """
        routing = self._unshared and self._unshared.routing
        if routing:
            routing.update({block: self.packing.whole(logits) for block, logits in routing.items()})
        self.packing = dataclasses.replace(self.packing, source=None)
        return self.packing.real(padded)
