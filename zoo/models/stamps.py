"""Telling whether a network has changed, for what is recorded from it and what is remembered of its results."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zoo.models.layers.experts import SeparateExperts
from zoo.models.layers.weights import untouched

_SAMPLES = 4
_HELD = itemgetter("_modules", "_parameters", "_buffers")
_SWITCHES = ("enabled", "scale", "dropout", "training")


def _modules(root: nn.Module, left_out: nn.Module | None, quick: bool) -> Iterator[nn.Module]:
    waiting: list[nn.Module | None] = [root]
    for module in waiting:
        if module is not None and module is not left_out:
            skipped = quick and isinstance(module, SeparateExperts)
            waiting += [module._modules.get("adapter")] if skipped else module._modules.values()
            yield module


def _tensors(module: nn.Module) -> list[Tensor]:
    return [x for x in (*module._parameters.values(), *module._buffers.values()) if x is not None]


@dataclass(frozen=True)
class Stamp:
    structure: list[object]  # the modules, their switches and the addresses of their tensors
    edits: list[int]  # PyTorch's counts of changes in place

    @classmethod
    def of(cls, root: nn.Module, left_out: nn.Module | None = None, *, quick: bool) -> Self | None:
        """None if a hook, a patch or dropout could make two passes differ.

        A `quick` one leaves out separate experts, which are too many to walk at each step.
        """
        structure, edits = list[object](), list[int]()
        for module in _modules(root, left_out, quick):
            own = vars(module)
            if type(module).forward is not nn.Module.forward and not untouched(module):  # Containers are never called.
                return None
            if own.get("dropout") and module.training:
                return None
            structure += id(module), own.get("enabled"), own.get("scale")
            for tensor in _tensors(module):
                structure += tensor.data_ptr(), tensor.dtype
                edits.append(0 if tensor.is_inference() else tensor._version)
        return cls(structure, edits)


class Watch:
    """The quick stamp at every step. Walking the modules takes milliseconds, so a glance comes first."""

    def __init__(self, root: nn.Module, left_out: nn.Module | None) -> None:
        self._root, self._left_out = root, left_out
        self._stamp: Stamp | None = None
        self._seen: list[object] = []

    def stamp(self) -> Stamp | None:
        if self._stamp is None and Stamp.of(self._root, self._left_out, quick=True) is None:
            return None
        if self._stamp is None or self._glance() != self._seen:
            self._survey()
        return self._stamp

    def _survey(self) -> None:
        self._modules = list(_modules(self._root, self._left_out, quick=True))
        self._attributes = list(map(vars, self._modules))
        self._switched = [own for own in self._attributes if not own.keys().isdisjoint(_SWITCHES[:-1])]
        self._tensors = [tensor for module in self._modules for tensor in _tensors(module)]
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._seen, self._stamp = self._glance(), Stamp.of(self._root, self._left_out, quick=True)

    def _glance(self) -> list[object]:
        """All that a stamp depends on, gathered with no loop in Python."""
        attributes, types = self._attributes, list(map(type, self._modules))
        return [
            list(map(id, chain.from_iterable(map(dict.values, chain.from_iterable(map(_HELD, attributes)))))),
            list(map(len, attributes)),
            (
                types,
                {kind: attrgetter("forward")(kind) for kind in set(types)},
                RemovableHandle.next_id,
            ),  # It counts hooks.
            [list(map(own.get, _SWITCHES)) for own in self._switched],
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(attrgetter("dtype"), self._tensors)),
            list(map(attrgetter("_version"), self._counted)),
        ]


def sample_weights(root: nn.Module) -> bytes:
    """A few values of every weight. They show most edits through `.data`, which PyTorch does not count."""
    dense = (x.detach() for module in _modules(root, None, True) for x in _tensors(module) if x.is_contiguous())
    samples = [
        x.view(-1)[:: x.numel() // _SAMPLES + 1].clone(memory_format=torch.contiguous_format).view(torch.uint8)
        for x in dense
        if x.numel()
    ]
    return torch.cat(samples).numpy(force=True).tobytes()
