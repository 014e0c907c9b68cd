"""`torch.autocast`: activations take its dtype where they enter a stack, and fp32 weights are rounded for each product.

The ops themselves ignore autocast, since their dtypes are part of their contracts.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.kernels import ExpertWeights

is_on = torch._C._is_any_autocast_enabled


def narrowed(x: Any) -> Any:
    """An fp32 tensor in autocast's dtype, if that is on for its device. Anything else stays as it is."""
    if not (is_on() and isinstance(x, Tensor) and x.dtype == torch.float32) or x.is_meta:
        return x
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def narrowed_experts(weights: ExpertWeights) -> ExpertWeights:
    stacks = weights.gate, weights.up, weights.down
    return ExpertWeights(*(_NarrowedOnDemand(x) if isinstance(x, Sequence) else narrowed(x) for x in stacks))


class _NarrowedOnDemand(Sequence[Any]):
    """Only the experts that are looked at are rounded. That may be within an op, where autocast is off."""

    def __init__(self, matrices: Sequence[Any]) -> None:
        self._matrices, self._rounded = matrices, dict[int, Any]()
        self._dtype = getattr(narrowed(matrices[0]), "dtype", None)

    def __len__(self) -> int:
        return len(self._matrices)

    def __getitem__(self, index: Any) -> Any:
        if index not in self._rounded:
            matrix = self._matrices[index]
            is_wide = isinstance(matrix, Tensor) and matrix.dtype == torch.float32
            self._rounded[index] = matrix.to(self._dtype) if is_wide else matrix
        return self._rounded[index]


def off(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_on() else contextlib.nullcontext()


def off_if_in_conflict(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[object]:
    """Activations of 16 bits keep their dtype, and autocast cannot even join tensors of the other such dtype."""
    if is_on() and dtype.itemsize == 2 and torch.get_autocast_dtype(device.type) != dtype:
        return off(device)
    return contextlib.nullcontext()
