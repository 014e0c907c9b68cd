"""The experts in separate steps, each of which has a gradient. An adapter adds its own terms to the two products."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from zoo.kernels.autograd import Backend
from zoo.kernels.layout import ExpertWeights
from zoo.kernels.ops.grouped_project.gradient import grouped_project
from zoo.kernels.ops.swiglu.gradient import swiglu


def mix(
    run: Callable[[Tensor, Tensor], Tensor], count: int, x: Tensor, shares: Tensor, chosen: Tensor,
    shared: Tensor | None = None, shared_gate: Tensor | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The `experts` op around `run(rows, counts)`, which gets a row for each (token, slot) pair, sorted by expert."""
    ids = chosen.flatten().long()
    order, counts = ids.argsort(stable=True), chosen.new_zeros(count).index_add_(0, ids, chosen.new_ones(ids.shape))
    results = run(x.index_select(0, order // chosen.shape[1]), counts).index_select(0, order.argsort())
    out = (results.unflatten(0, chosen.shape) * shares[:, :, None]).sum(1)
    if shared is not None and shared_gate is not None:
        out = torch.addcmul(out, shared, shared_gate.float().sigmoid())
    return (out if residual is None else out + residual).to(x.dtype)


def experts(
    backend: Backend, x: Tensor, weights: ExpertWeights, shares: Tensor, chosen: Tensor, **added: Tensor | None
) -> Tensor:
    def run(rows: Tensor, counts: Tensor) -> Tensor:
        product = partial(grouped_project, backend, counts=counts)
        return product(swiglu(backend, product(rows, weights.gate), product(rows, weights.up)), weights.down)

    return mix(run, len(weights.gate), x, shares, chosen, **added)
