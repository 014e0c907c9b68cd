"""Which weights `quantize=` narrows, and narrowing one a few megabytes at a time."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from zoo.kernels.quantized import Matrix, Quantized, allocate, quantize
from zoo.models.layers.decoder import Network
from zoo.models.layers.experts import STACKS, StackedExperts
from zoo.models.layers.weights import Linear, WeightOwner

# Small, and their errors would change which experts run or how fast a state fades.
_GATES = ("gate", "shared_expert_gate", "in_proj_a", "in_proj_b")
_CHUNK = 1 << 23  # values


def block_matrices(network: Network) -> Iterator[tuple[WeightOwner, str]]:
    for path, module in network.decoder.layers.named_modules():
        if isinstance(module, StackedExperts):
            yield from ((module, name) for name in STACKS)
        elif isinstance(module, Linear) and path.rpartition(".")[2] not in _GATES:
            yield module, "weight"


def formats(network: Network, format: str) -> dict[tuple[WeightOwner, str], str]:
    """The head, whose errors reach the logits directly, and the embedding keep 8 bits. The tower is left alone."""
    ends = [module for module in (network.decoder.embed_tokens, network.lm_head) if module is not None]
    return dict.fromkeys(block_matrices(network), format) | {(module, "weight"): "int8" for module in ends}


def narrow(
    shape: Sequence[int], sources: Sequence[tuple[tuple[int, slice] | None, Matrix]],
    format: str, device: torch.device, release: Callable[[Tensor], None],
) -> Quantized:  # fmt: skip
    """A weight from its mapped sources, each part of which is given to `release` when it has been read."""
    result = allocate(shape, format, device)
    for place, source in sources:
        assert isinstance(source, Tensor)
        target = result if place is None else result[place[0]].narrow(-2, place[1].start, len(source))
        matrices = [(target, source)] if source.dim() == 2 else [(target[i], own) for i, own in enumerate(source)]
        for into, matrix in matrices:
            step = max(1, _CHUNK // matrix.shape[1])
            for start in range(0, len(matrix), step):
                rows = slice(start, start + step)
                codes = quantize(matrix[rows], format)
                into.values[rows], into.scales[rows] = codes.values, codes.scales
                release(matrix[rows])
    return result
