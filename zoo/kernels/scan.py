"""The order and the states of a scan over packed segments, for the references of the two scans."""

from collections.abc import Callable

import torch
from torch import Tensor

from zoo.kernels.layout import Segments, States


def scan(
    step: Callable[[int, Tensor], tuple[Tensor, Tensor]], zeros: Tensor,
    segments: Segments, states: States | None, snapshots: Tensor | None,
) -> Tensor:  # fmt: skip
    """Call `step(token, state)` for each token's output and next state: parents first, then their children."""
    starts, parents = segments.starts.tolist(), segments.parents.tolist()
    reads, writes = (states.read.tolist(), states.write.tolist()) if states else ([], [])
    outs: dict[int, Tensor] = {}
    finals: dict[int, Tensor] = {}
    for segment in sorted(range(len(parents)), key=lambda index: parents[index] >= 0):
        state = zeros
        if parents[segment] >= 0:
            state = finals[parents[segment]]
        elif states and reads[segment] >= 0:
            state = states.initial[reads[segment]]
        for token in range(starts[segment], starts[segment + 1]):
            outs[token], state = step(token, state)
            if snapshots is not None:
                snapshots[token] = state
        finals[segment] = state
        if states and writes[segment] >= 0:
            states.final[writes[segment]] = state
    return torch.stack([outs[token] for token in range(segments.tokens)])
