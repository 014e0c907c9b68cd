"""What a layer keeps of a sequence between passes. A layer declares a state by holding one as an attribute.

The pool allocates, forks, snapshots and sizes what is declared, and knows nothing else about a network.
"""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.kernels import States
from zoo.models.batch import Batch, Stored
from zoo.models.layers.split import Split

PAGE_SIZE = 16  # tokens


@dataclass(frozen=True)
class PagedState:
    """State that grows with a sequence, such as keys: `shape` (heads, width) for each `tokens_per_row` tokens.

    `name` and `layer`, the block's index, tell it from the network's other states. It has the cache's dtype. Under
    `cache_dtype="int8"` it has the activations', unless it `takes_int8`: its rows are then those of `kernels.Pages`.
    """

    name: str
    layer: int
    shape: tuple[int, ...]
    _: KW_ONLY
    split: Split | None = None
    tokens_per_row: int = 1
    takes_int8: bool = False

    def pages(self, batch: Batch) -> Tensor:
        """[pages, heads, 16 / tokens_per_row, width], in a batch that has a cache.

        Token t belongs in page `batch.stored.slots[t] // 16`, or nowhere if that is negative. `batch.stored.table` is
        the `PageTable` of the batch's sequences.
        """
        return _tensor_of(self, batch.stored)


@dataclass(frozen=True)
class SlotState:
    """State of one size for each sequence, such as a convolution's window or a recurrent state. It starts as zeros.

    `name` and `layer`, the block's index, tell it from the network's other states.
    """

    name: str
    layer: int
    shape: tuple[int, ...]
    _: KW_ONLY
    split: Split | None = None
    dtype: torch.dtype = torch.float32

    def for_kernel(self, batch: Batch) -> tuple[States | None, Tensor | None]:
        """The `states` and `snapshots` arguments of `kernels.causal_conv` and `kernels.delta_rule`."""
        if (stored := batch.stored) is None:
            return None, None
        slots = _tensor_of(self, stored)
        return States(slots, slots, stored.read, stored.write), stored.snapshots.get(self)

    def read(self, batch: Batch) -> Tensor:
        """[sequences, *shape]: what the cache holds from earlier passes, or zeros.

        A sequence that has a parent in the batch continues from that parent's last token instead, which is the layer's
        own work.
        """
        if (stored := batch.stored) is None:
            return batch.positions.new_zeros(len(batch.segments), *self.shape, dtype=self.dtype)
        is_new = (stored.read < 0).view(-1, *[1] * len(self.shape))
        return _tensor_of(self, stored).index_select(0, stored.read.clamp(min=0)).masked_fill(is_new, 0)

    def write(self, batch: Batch, after_each_token: Tensor) -> None:
        """Store each sequence's last state, from [T, *shape]. The others serve to roll back drafts that were wrong."""
        if (stored := batch.stored) is None:
            return
        if self in stored.snapshots:
            stored.snapshots[self].copy_(after_each_token)
        # A row that only fills a recorded step has no slot. It repeats the first row's write, which needs no branch.
        rows = torch.arange(len(batch.segments), device=stored.write.device) * (stored.write >= 0)
        last_tokens = batch.segments.starts[1:].index_select(0, rows) - 1
        last_states = after_each_token.index_select(0, last_tokens).to(self.dtype)
        _tensor_of(self, stored).index_copy_(0, stored.write.index_select(0, rows).long(), last_states)


State = PagedState | SlotState


def _tensor_of(state: State, stored: Stored | None) -> Tensor:
    if stored is None or (tensor := stored.tensors.get(state)) is None:
        raise InputError(
            f"the batch has no cache for the {state.name} of block {state.layer}; "
            "a state must be an attribute of a module of the network when the model is loaded"
        )
    return tensor


def states_of(module: nn.Module) -> dict[str, State]:
    """The states that this one module declares, by the names of their attributes."""
    return {name: value for name, value in vars(module).items() if isinstance(value, State)}


def declared_states(network: nn.Module) -> tuple[State, ...]:
    return tuple(state for module in network.modules() for state in states_of(module).values())
