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
    """The mean and the worst of a figure that is measured for each token."""

    mean: float
    worst: float

    @classmethod
    def of(cls, values: Iterable[Tensor]) -> Self:
        per_token = torch.cat(list(values)).nan_to_num(math.inf, math.inf)
        return cls(float(per_token.mean()), float(per_token.max()))


@dataclass(frozen=True)
class Report:
    errors: Mapping[str, Spread]  # for each layer, and then "logits"
    divergence: Spread  # KL(transformers || zoo), in nats
    agreed: int  # tokens after which both find the same one likeliest
    compared: int

    @classmethod
    def of(cls, pairs: Iterable[tuple[Trace, Trace]]) -> Self:
        """Compares zoo's trace with transformers' for each sample."""
        errors: dict[str, list[Tensor]] = {}
        divergences = []
        agreements = []
        for ours, theirs in pairs:
            for name, states in ours.layers.items():
                errors.setdefault(name, []).append(_errors(states, theirs.layers[name]))
            for actual, expected in zip(ours.logits.split(_ROWS), theirs.logits.split(_ROWS), strict=True):
                errors.setdefault("logits", []).append(_errors(actual, expected))
                log_q, log_p = actual.double().log_softmax(1), expected.double().log_softmax(1)
                divergences.append((log_p.exp() * (log_p - log_q)).sum(1).clamp(min=0))
                agreements += (actual.argmax(1) == expected.argmax(1)).tolist()
        spreads = {name: Spread.of(values) for name, values in errors.items()}
        return cls(spreads, Spread.of(divergences), sum(agreements), len(agreements))


def _errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Returns each token's relative error, since a few tokens have states a thousand times as large as the rest."""
    return torch.tensor([relative_error(*rows) for rows in zip(actual, expected, strict=True)], dtype=torch.float64)


def input_difference(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> str | None:
    """Describes the first way in which two processors' outputs for one prompt differ, or returns None."""
    our_ids, their_ids = ours["input_ids"][0].tolist(), theirs["input_ids"][0].tolist()
    if our_ids != their_ids:
        pairs = enumerate(zip(our_ids, their_ids, strict=False))
        place = next((index for index, pair in pairs if pair[0] != pair[1]), min(len(our_ids), len(their_ids)))
        return f"the ids differ from token {place} on (zoo has {len(our_ids)}, transformers {len(their_ids)})"
    if "pixel_values" not in ours:
        return None
    grids = ours["image_grid_thw"].tolist(), theirs["image_grid_thw"].tolist()
    if grids[0] != grids[1]:
        return f"the grids of patches differ (zoo has {grids[0]}, transformers {grids[1]})"
    error = relative_error(ours["pixel_values"], theirs["pixel_values"])
    return f"the pixels differ by {error:.1e}" if error > _PIXEL_TOLERANCE else None
