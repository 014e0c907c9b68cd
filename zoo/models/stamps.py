"""Telling whether a network has changed, for what is recorded from it and what is remembered of its results."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from zoo.models.layers.experts import SeparateExperts
from zoo.models.layers.weights import untouched

_SAMPLES = 4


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


def sample_weights(root: nn.Module) -> bytes:
    """A few values of every weight. They show most edits through `.data`, which PyTorch does not count."""
    dense = (x.detach() for module in _modules(root, None, True) for x in _tensors(module) if x.is_contiguous())
    samples = [
        x.view(-1)[:: x.numel() // _SAMPLES + 1].clone(memory_format=torch.contiguous_format).view(torch.uint8)
        for x in dense
        if x.numel()
    ]
    return torch.cat(samples).numpy(force=True).tobytes()
