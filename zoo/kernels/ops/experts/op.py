"""`experts`, registered with PyTorch.

For a gradient it runs in separate steps, each of which has one. An adapter adds its own terms to those steps.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.backends import forward_kernel
from zoo.kernels.cpu.recording import on_host
from zoo.kernels.flat import flat_weights, matrices_from, weights_from
from zoo.kernels.layout import ExpertWeights, Matrices
from zoo.kernels.library import register
from zoo.kernels.op import Op
from zoo.kernels.ops.experts import reference
from zoo.kernels.ops.grouped_project import op as grouped_project
from zoo.kernels.ops.swiglu import op as swiglu
from zoo.kernels.quantized import Matrix, columns_of, storage
from zoo.kernels.rounding import for_backend


@register(fake=lambda x, *others: x.new_empty(x.shape))
def _experts(
    backend: str, x: Tensor, shares: Tensor, chosen: Tensor,
    values: list[Tensor], scales: list[Tensor], formats: str, depths: list[int],
    shared: Tensor | None, shared_gate: Tensor | None, residual: Tensor | None, round_for_bits: int,
) -> Tensor:  # fmt: skip
    """The weights are the stacks of gate, up and down; or all gates, then all ups, then all downs."""
    matrices = weights_from(values, scales, formats, depths)
    count = len(matrices) // 3
    weights = ExpertWeights(*(matrices_from(matrices[start : start + count]) for start in (0, count, 2 * count)))
    return forward_kernel("experts", backend)(
        x, weights, shares, chosen, shared=shared, shared_gate=shared_gate, residual=residual,
        **for_backend(backend, round_for_bits),
    )  # fmt: skip


def share_a_kernel(weights: ExpertWeights) -> bool:
    """Whether the fused kernels take them: gate and up have one format, and no columns are reordered."""
    gate, up, down = (
        matrices if isinstance(matrices, Matrix) else matrices[0]
        for matrices in (weights.gate, weights.up, weights.down)
    )
    return storage(gate) == storage(up) and all(columns_of(matrix) is None for matrix in (gate, up, down))


def tuned(
    backend: str, x: Tensor, weights: ExpertWeights, shares: Tensor, chosen: Tensor,
    *, shared: Tensor | None = None, shared_gate: Tensor | None = None, residual: Tensor | None = None,
    round_for_bits: int = 0,
) -> Tensor:  # fmt: skip
    projections = weights.gate, weights.up, weights.down
    if not share_a_kernel(weights):
        return _in_steps(
            grouped_project.tuned, backend, x, weights, shares, chosen,
            shared=shared, shared_gate=shared_gate, residual=residual, round_for_bits=round_for_bits,
        )  # fmt: skip
    keywords = shared, shared_gate, residual, round_for_bits
    stacks = [projection for projection in projections if isinstance(projection, Matrix)]
    if len(stacks) == 3:
        return _experts(backend, x, shares, chosen, *flat_weights(stacks), *keywords)
    if x.is_cpu and chosen.numel() and not torch.compiler.is_compiling():
        return _with_chosen_experts(backend, x, projections, shares, chosen, *keywords)
    matrices = [projection[index] for projection in projections for index in range(len(projection))]
    return _experts(backend, x, shares, chosen, *flat_weights(matrices), *keywords)


@on_host
def _with_chosen_experts(
    backend: str, x: Tensor, projections: Sequence[Matrices], shares: Tensor, chosen: Tensor, *keywords: Any
) -> Tensor:
    """Of lists of hundreds, only the experts that some token chose are looked up, and they are numbered anew."""
    used, renumbered = chosen.unique(return_inverse=True)
    indices = used.tolist()
    if indices[0] < 0 or indices[-1] >= len(projections[0]):
        raise KernelError(f"chosen must hold indices of the {len(projections[0])} experts")
    matrices = [projection[index] for projection in projections for index in indices]
    return _experts(backend, x, shares, renumbered.int(), *flat_weights(matrices), *keywords)


def mix(
    run: Callable[[Tensor, Tensor], Tensor], count: int, x: Tensor, shares: Tensor, chosen: Tensor,
    shared: Tensor | None = None, shared_gate: Tensor | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The `experts` op around `run(rows, counts)`, which gets a row for each (token, slot) pair, sorted by expert."""
    ids = chosen.flatten().long()
    order = ids.argsort(stable=True)
    counts = chosen.new_zeros(count).index_add_(0, ids, chosen.new_ones(ids.shape))
    results = run(x.index_select(0, order // chosen.shape[1]), counts).index_select(0, order.argsort())
    out = (results.unflatten(0, chosen.shape) * shares[:, :, None]).sum(1)
    return add_to_routed(out, shared, shared_gate, residual).to(x.dtype)


def add_to_routed(
    out: Tensor, shared: Tensor | None = None, shared_gate: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """The op's keywords, added to the fp32 sum of the routed experts."""
    if shared is not None and shared_gate is not None:
        out = torch.addcmul(out, shared, shared_gate.float().sigmoid())
    return out if residual is None else out + residual


def _in_steps(
    multiply: Callable[..., Tensor], backend: str, x: Tensor, weights: ExpertWeights, shares: Tensor, chosen: Tensor,
    *, round_for_bits: int = 0, **added: Tensor | None,
) -> Tensor:  # fmt: skip
    multiply = functools.partial(multiply, round_for_bits=round_for_bits)

    def run(rows: Tensor, counts: Tensor) -> Tensor:
        gate, up = multiply(backend, rows, weights.gate, counts), multiply(backend, rows, weights.up, counts)
        return multiply(backend, swiglu.tuned(backend, gate, up), weights.down, counts)

    return mix(run, len(weights.gate), x, shares, chosen, **added)


differentiable = functools.partial(_in_steps, grouped_project.differentiable)
experts = Op(reference.experts, reference.check, tuned, differentiable)
