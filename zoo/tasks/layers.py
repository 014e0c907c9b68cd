"""The names by which hidden states are asked for."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from zoo.errors import InputError

Layer = int | str


def resolve_layers(capture: Any, depth: int) -> dict[Layer, Layer]:
    """Maps each layer name in `capture` to "embed", "final" or a block index that is not negative."""
    resolved: dict[Layer, Layer] = {}
    names = capture.tolist() if isinstance(capture, (Tensor, np.ndarray)) else () if capture is None else capture
    for layer in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        if isinstance(layer, str) and layer == "all":
            every: list[Layer] = ["embed", *range(depth), "final"]
            resolved |= {name: name for name in every}
        elif isinstance(layer, str) and layer in ("embed", "final"):
            resolved[layer] = layer
        elif isinstance(layer, numbers.Integral) and not isinstance(layer, bool) and -depth <= int(layer) < depth:
            resolved[int(layer)] = int(layer) % depth
        else:
            raise InputError(
                f'there is no layer {layer!r}; the layers are {-depth} to {depth - 1}, "embed" and "final", or "all"'
            )
    return resolved
