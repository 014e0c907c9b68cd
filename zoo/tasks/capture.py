"""Hidden states on their way out of a pass, padded again.

Where a gradient is recorded, the pass goes on from the padded tensor that the caller gets. So `retain_grad`, hooks
and `autograd.grad` on it see everything that follows, as they do on transformers' hidden states.
"""

import dataclasses
from collections.abc import Collection

from torch import Tensor

from zoo.models.batch import Batch
from zoo.models.layers.decoder import Detour
from zoo.tasks.layers import Layer
from zoo.tasks.packing import Packing


class Copies(list[Layer]):
    """A `capture` whose tensors never reach the user, so the pass need not go on from them."""


class Capture:
    """The observer of one pass. `packing` describes the tokens that are running at the moment."""

    def __init__(self, layers: Collection[Layer], packing: Packing, unshared: Batch | None) -> None:
        """`unshared` is the batch of whole sequences, or None if the captured tensors may be copies."""
        self.packing, self.padded = packing, dict[Layer, Tensor]()
        self._layers, self._unshared = layers, unshared
        self._after_final: Tensor | None = None

    def observe(self, layer: Layer, hidden: Tensor) -> Detour | None:
        if layer not in self._layers:
            return None
        self.padded[layer] = self._pad(hidden.clone())  # A later hook may edit the original in place.
        if self._unshared is None or not hidden.requires_grad:
            return None
        hidden = self._go_on_from(self.padded[layer])
        self._after_final = hidden if layer == "final" else None
        return Detour(hidden, self._unshared)

    def final(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The network's output, padded for the caller and packed for the head."""
        if hidden is self._after_final and not hidden._version:  # No hook on the network has changed it.
            return self.padded["final"], hidden
        padded = self._pad(hidden)
        return padded, self._go_on_from(padded) if hidden.requires_grad else hidden

    def _pad(self, hidden: Tensor) -> Tensor:
        return self.packing.spread(self.packing.whole(hidden))

    def _go_on_from(self, padded: Tensor) -> Tensor:
        """Sharing ends here: a prefix that ran once would have only the sum of its rows' gradients."""
        routing = self._unshared and self._unshared.routing
        if routing:
            routing.update({block: self.packing.whole(logits) for block, logits in routing.items()})
        self.packing = dataclasses.replace(self.packing, source=None)
        return self.packing.real(padded)
