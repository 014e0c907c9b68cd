"""Which weights `quantize=` narrows, and narrowing one a few megabytes at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo.checkpoint.assign import Assignment
from zoo.kernels.format import FORMATS
from zoo.kernels.quantized import Quantized, allocate, quantize
from zoo.models.layers.weights import Declaration, Role

_CHUNK = 1 << 23  # values


def format_for(declaration: Declaration, chosen: str | None) -> str | None:
    """The format that `quantize=chosen` gives a weight, or None if it stays as it is."""
    # A router's errors would change which experts run.
    if chosen is None or declaration.precise or declaration.role in (None, Role.VISION, Role.ROUTER):
        return None
    # The head's errors reach the logits directly, and the embedding may serve as the head.
    return "int8" if declaration.role in (Role.HEAD, Role.EMBEDDING) else chosen


def quantize_in_chunks(
    assignment: Assignment, format: str, device: torch.device, release: Callable[[Tensor], None]
) -> Quantized:
    """Quantise a weight from its mapped sources. Each chunk of them is given to `release` when it has been read."""
    result = allocate(assignment.shape, format, device)
    block_rows = FORMATS[format].block[0]
    for source in assignment.sources:
        stored: Any = source.matrix
        place: Any = source.place_in(result)
        pairs = [(place, stored)] if stored.dim() == 2 else [(place[i], matrix) for i, matrix in enumerate(stored)]
        for target, matrix in pairs:
            step = max(1, _CHUNK // matrix.shape[1] // block_rows) * block_rows
            for start in range(0, len(matrix), step):
                chunk = matrix[start : start + step]
                codes, rows = quantize(chunk, format), target.narrow(-2, start, len(chunk))
                rows.values.copy_(codes.values)
                rows.scales.copy_(codes.scales)
                release(chunk)
    return result
