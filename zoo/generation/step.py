"""The device's part of an engine step, which never waits for the device."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zoo.generation.sampler import Sampler
from zoo.kernels.cpu.tape import Tape
from zoo.models.batch import Batch
from zoo.models.layers.decoder import Network
from zoo.models.layers.experts import SeparateExperts
from zoo.models.layers.weights import untouched

_MOST_REPLAYED = 8  # More rows take long enough to hide Python, and a tape holds the activations of every block.


class Stepper:
    """Takes the steps of one call. On the CPU kernels, a decode step is recorded and replayed while its shape lasts."""

    _logits: Tensor  # which a replay renews

    def __init__(self, network: Network, replay: bool = True) -> None:
        self._network, self._replay = network, replay
        self._key: object = None
        self._tape, self._inputs = Tape(), list[Tensor]()

    def next_tokens(
        self, ids: Tensor, batch: Batch, rows: Tensor, rolls: Tensor, samplers: Sequence[Sampler]
    ) -> Tensor:
        """A token for each of `rows` of the batch."""
        network = self._network
        if not samplers:
            network(ids, batch)
            return rows

        def compute() -> Tensor:
            return network.logits(network(ids, batch).index_select(0, rows))

        key = self._shape(batch, len(samplers))
        if key is None:
            logits = compute()
        else:
            inputs = [ids, rows, *_indices(batch)]
            if key == self._key:
                for old, new in zip(self._inputs, inputs, strict=True):
                    old.numpy()[:] = new.numpy()
                self._tape.replay()
            else:
                self._key, self._tape = None, Tape()
                self._logits, self._inputs, self._key = self._tape.record(compute), inputs, key
            logits = self._logits
        each = zip(samplers, logits.unbind(), rolls.unbind(), strict=True)
        return torch.cat([sampler.choose(row, roll) for sampler, row, roll in each])

    def _shape(self, batch: Batch, rows: int) -> object:
        """Everything that a recording of this step would depend on, or None if the step has to run in Python."""
        network, stored = self._network, batch.stored
        if not self._replay or not stored or batch.visual or not batch.segments.tokens == rows <= _MOST_REPLAYED:
            return None
        if network.device.type != "cpu" or any(how not in ("auto", "cpu") for how in network.kernels.choices.values()):
            return None
        memory = [pages.keys for pages in stored.pages.values()] + [state.final for state, _ in stored.states.values()]
        key: list[Any] = [stored.table.pages.shape, network.dtype, *(tensor.shape[0] for tensor in memory)]
        for module in _modules(network, network.tower):
            if type(module).forward is not nn.Module.forward and not untouched(module):  # Containers are never called.
                return None
            tensors = (*module._parameters.values(), *module._buffers.values())
            key += module, module.training, getattr(module, "enabled", None)
            key += (tensor.data_ptr() for tensor in tensors if tensor is not None)
        return key


def _modules(root: nn.Module, left_out: nn.Module | None) -> Iterator[nn.Module]:
    """Those that a decode step uses. Separate experts are too many to walk, and a replay looks them up anew."""
    waiting: list[nn.Module | None] = [root]
    for module in waiting:
        if module is not None and module is not left_out:
            waiting += [module.active_adapter] if isinstance(module, SeparateExperts) else module._modules.values()
            yield module


def _indices(batch: Batch) -> list[Tensor]:
    assert batch.stored
    table, states = batch.stored.table, next(iter(batch.stored.states.values()), ())  # Every block has the same slots.
    slots = [indices for state in states[:1] for indices in (state.read, state.write)]
    return [batch.positions, batch.stored.slots, table.pages, table.lengths, *slots]
