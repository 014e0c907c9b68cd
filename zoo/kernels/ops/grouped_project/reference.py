import functools

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect, expect_matrix
from zoo.kernels.layout import Matrices
from zoo.kernels.ops.project.reference import project
from zoo.kernels.quantized import Matrix


def grouped_project(x: Tensor, weights: Matrices, counts: Tensor, *, round_for_bits: int = 0) -> Tensor:
    """The first `counts[0]` rows of x times `weights[0].T`, the next `counts[1]` times `weights[1].T`, and so on.

    x: [P, K]; weights: a stack [E, N, K] or a list, as in `ExpertWeights`; counts: int32 [E], which add up to P.
    Returns [P, N] in x's dtype. `round_for_bits` is as in `project`.
    """
    groups = enumerate(x.split(counts.tolist()))
    multiply = functools.partial(project, round_for_bits=round_for_bits)
    return torch.cat([multiply(rows, [weights[index]])[0] for index, rows in groups if len(rows) or not index])


def check(x: Tensor, weights: Matrices, counts: Tensor, *, round_for_bits: int = 0) -> None:
    expect("x", x, None, None)
    expect("counts", counts, len(weights), dtype=torch.int32)
    if not len(weights):
        raise KernelError("weights must hold at least one matrix")
    if isinstance(weights, Matrix):
        expect_matrix("weights", weights, None, None, x.shape[1])
