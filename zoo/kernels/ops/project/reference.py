from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect, expect_matrix
from zoo.kernels.ops.swiglu.reference import swiglu
from zoo.kernels.quantized import Matrix, Quantized, storage
from zoo.kernels.rounding import as_met_by


def project(
    x: Tensor,
    weights: Sequence[Matrix],
    biases: Sequence[Tensor] | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    round_for_bits: int = 0,
) -> tuple[Tensor, ...]:
    """x @ weight.T + bias for several weights at once, which need not be neighbours in memory.

    x: [T, K]; weights: each [N_i, K], in any float dtype or `Quantized`; biases: each [N_i].
    Returns each [T, N_i] in x's dtype.
    `activation="swiglu"` takes two weights, gate and up, and returns the one tensor silu(gate) * up.
    `residual` [T, N] is added last, to a call that returns one tensor.
    On a CPU, x is rounded to 8 bits for weights in integers of at most `round_for_bits` bits, if 32 divides K.
    """
    outs: tuple[Tensor, ...] = ()
    for i, weight in enumerate(weights):
        plain = weight if isinstance(weight, Tensor) else weight.dequantize()
        bias = biases[i].to(x.dtype) if biases else None
        outs += (F.linear(as_met_by(weight, x, round_for_bits), plain.to(x.dtype), bias),)
    if activation:
        outs = (swiglu(*outs),)
    return outs if residual is None else (outs[0] + residual,)


def check(
    x: Tensor,
    weights: Sequence[Matrix],
    biases: Sequence[Tensor] | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    round_for_bits: int = 0,
) -> None:
    expect("x", x, None, None)
    if isinstance(weights, (Tensor, Quantized)) or not weights or (biases is not None and len(biases) != len(weights)):
        raise KernelError("project takes a list of weights, and either no biases or one for each")
    rows, depth = x.shape
    widths = [weight.shape[0] for weight in weights]
    for i, weight in enumerate(weights):
        expect_matrix("a weight", weight, widths[i], depth)
        if biases is not None:
            expect("a bias", biases[i], widths[i])
    if activation is not None and (activation != "swiglu" or len(weights) != 2 or widths[0] != widths[1]):
        raise KernelError('the only activation is "swiglu", and it takes two weights of one shape')
    if activation and storage(weights[0]) != storage(weights[1]):
        raise KernelError("gate and up must be stored in one format")
    if residual is not None and len(weights) > 1 and not activation:
        raise KernelError("a residual can only be added to a single output")
    expect("residual", residual, rows, widths[0], dtype=x.dtype)
