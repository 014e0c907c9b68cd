"""Inputs rounded to 8 bits, which lets a CPU multiply quantised weights in integers.

Each 32 inputs of one token become 256 even levels from the least of them to the greatest. Activations have outliers on
one side, so this changes a model's predictions a third as much as levels that are symmetric about zero.
"""

import torch
from torch import Tensor

from zoo.kernels.quantized import Matrix, as_stored, columns_of, format_of, in_stored_order

INPUT_GROUP, LARGEST_INPUT = 32, 255
LEAST_RANGE = 1e-30  # Keeps the inverse of a group's range finite.
FOR_FEW_BITS, FOR_ALL_INTEGERS = 6, 8  # values of the ops' `round_for_bits`


def rounds_inputs(weight: Matrix, round_for_bits: int) -> bool:
    """Whether the CPU rounds the inputs that meet this weight."""
    format = format_of(weight)
    packing = format and format.integer_packing
    return bool(packing and packing.codes.width <= round_for_bits and not as_stored(weight).shape[-1] % INPUT_GROUP)


def round_inputs(x: Tensor) -> Tensor:
    """x [T, K] as the weights meet it, in fp32. Gradients pass through unchanged."""
    groups = x.detach().float().unflatten(1, (-1, INPUT_GROUP))
    least, greatest = groups.aminmax(dim=2, keepdim=True)
    span = (greatest - least).clamp(min=LEAST_RANGE)
    levels = ((groups - least) * torch.full_like(span, LARGEST_INPUT).div(span)).round()
    return (levels * (span * (1 / LARGEST_INPUT)) + least).flatten(1) + (x - x.detach())


def as_met_by(weight: Matrix, x: Tensor, round_for_bits: int) -> Tensor:
    """For the reference: x, rounded if the CPU's kernels would do that, in groups of the weight's stored columns."""
    if not (x.is_cpu and rounds_inputs(weight, round_for_bits)):
        return x
    if (columns := columns_of(weight)) is None:
        return round_inputs(x).to(x.dtype)
    rounded = round_inputs(in_stored_order(x, columns)).to(x.dtype)
    return x.new_zeros(len(x), x.shape[1] + 1).scatter(1, columns.expand_as(rounded), rounded)[:, :-1]


def for_backend(backend: str, round_for_bits: int) -> dict[str, int]:
    """The keywords for a backend's kernel. Triton's do not round, since a GPU would gain nothing."""
    return {"round_for_bits": round_for_bits} if backend == "cpu" else {}
