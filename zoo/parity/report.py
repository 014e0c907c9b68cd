"""How far two sets of traces lie apart."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from zoo.kernels.compare import relative_error
from zoo.parity.samples import Trace

_PIXEL_TOLERANCE = 1e-5
_ROWS = 16  # widened to fp64 at a time


@dataclass(frozen=True)
class Spread:
    """Of one figure for each token."""

    mean: float
    worst: float

    @classmethod
    def of(cls, values: Iterable[Tensor]) -> Self:
        every = torch.cat(list(values)).nan_to_num(math.inf, math.inf)
        return cls(float(every.mean()), float(every.max()))


@dataclass(frozen=True)
class Report:
    errors: Mapping[str, Spread]  # for each layer, and then "logits"
    divergence: Spread  # KL(transformers || zoo), in nats
    agreed: int  # tokens after which both find the same one likeliest
    compared: int

    @classmethod
    def of(cls, pairs: Iterable[tuple[Trace, Trace]]) -> Self:
        """From zoo's trace and transformers' for each sample."""
        errors, divergences, same = dict[str, list[Tensor]](), list[Tensor](), list[bool]()
        for ours, theirs in pairs:
            for name, states in ours.layers.items():
                errors.setdefault(name, []).append(_errors(states, theirs.layers[name]))
            for actual, expected in zip(ours.logits.split(_ROWS), theirs.logits.split(_ROWS), strict=True):
                errors.setdefault("logits", []).append(_errors(actual, expected))
                q, p = actual.double().log_softmax(1), expected.double().log_softmax(1)
                divergences.append((p.exp() * (p - q)).sum(1).clamp(min=0))
                same += (actual.argmax(1) == expected.argmax(1)).tolist()
        return cls({name: Spread.of(own) for name, own in errors.items()}, Spread.of(divergences), sum(same), len(same))


def _errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Token by token, since a few tokens of a trained model are a thousand times as long as the rest."""
    return torch.tensor([relative_error(*rows) for rows in zip(actual, expected, strict=True)], dtype=torch.float64)


def input_difference(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> str | None:
    """The first way in which two processors' outputs for one prompt differ."""
    mine, other = ours["input_ids"][0].tolist(), theirs["input_ids"][0].tolist()
    if mine != other:
        place = next(
            (i for i, (a, b) in enumerate(zip(mine, other, strict=False)) if a != b), min(len(mine), len(other))
        )
        return f"the ids differ from token {place} on (zoo has {len(mine)}, transformers {len(other)})"
    if "pixel_values" not in ours:
        return None
    grids = ours["image_grid_thw"].tolist(), theirs["image_grid_thw"].tolist()
    if grids[0] != grids[1]:
        return f"the grids of patches differ (zoo has {grids[0]}, transformers {grids[1]})"
    error = relative_error(ours["pixel_values"], theirs["pixel_values"])
    return f"the pixels differ by {error:.1e}" if error > _PIXEL_TOLERANCE else None
