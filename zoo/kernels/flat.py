"""Segments, states and weights as the tensors and numbers that a registered op can take, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.kernels.layout import Matrices, Segments, States
from zoo.kernels.quantized import Matrix, Quantized
from zoo.kernels.tree import Tree

_PLAIN = "plain"


def flat_segments(segments: Segments) -> tuple[Tensor, Tensor, int, bool]:
    return segments.starts, segments.parents, segments.longest, segments.has_parents


def flat_tree(segments: Segments) -> tuple[Tensor | None, Tensor | None, Tensor | None, list[int]]:
    if (tree := segments._tree) is None:
        return None, None, None, []
    return tree.breadth_first, tree.depth_first, tree.subtrees, list(tree.generation_sizes)


def tree_from(
    breadth_first: Tensor | None, depth_first: Tensor | None, subtrees: Tensor | None, generation_sizes: list[int]
) -> Tree | None:
    if breadth_first is None or depth_first is None or subtrees is None:
        return None
    return Tree(breadth_first, depth_first, subtrees, tuple(generation_sizes))


def leading_singles(segments: Segments) -> int:
    """How many decoded tokens come first, for kernels that treat them apart. No compiled graph should depend on it."""
    return 0 if torch.compiler.is_compiling() else segments._leading_singles


def segments_from(
    packed: Tensor, starts: Tensor, parents: Tensor, longest: int, has_parents: bool, singles: int = 0,
    tree: Tree | None = None,
) -> Segments:  # fmt: skip
    """No kernel reads the lengths on the host. Leaving them out lets one compiled graph serve many batches."""
    return Segments(
        starts, parents, (), (), packed.shape[0], longest, has_parents, _leading_singles=singles, _tree=tree
    )


def states_from(
    initial: Tensor | None, final: Tensor | None, read: Tensor | None, write: Tensor | None
) -> States | None:
    if initial is None or final is None or read is None or write is None:
        return None
    return States(initial, final, read, write)


def flat_weights(weights: Sequence[Matrix]) -> tuple[list[Tensor], list[Tensor], str, list[int]]:
    """The values of all weights, the scales of the quantised ones, their formats' names, and their depths."""
    values, scales, formats, depths = [], [], [], []
    for weight in weights:
        if isinstance(weight, Quantized):
            values.append(weight.values)
            scales.append(weight.scales)
            formats.append(weight.format)
            depths.append(weight.depth)
        else:
            values.append(weight)
            formats.append(_PLAIN)
            depths.append(weight.shape[-1])
    return values, scales, ",".join(formats), depths


def weights_from(values: list[Tensor], scales: list[Tensor], formats: str, depths: list[int]) -> list[Matrix]:
    remaining_scales = iter(scales)
    return [
        tensor if format == _PLAIN else Quantized(tensor, next(remaining_scales), depth, format)
        for tensor, format, depth in zip(values, formats.split(","), depths, strict=True)
    ]


def as_list(matrices: Matrices) -> list[Matrix]:
    """The matrices of a list, or a list that holds the one stack."""
    return [matrices] if isinstance(matrices, (Tensor, Quantized)) else list(matrices)


def matrices_from(weights: list[Matrix]) -> Matrices:
    """The reverse of `as_list`."""
    return weights[0] if len(weights[0].shape) == 3 else weights
