"""out = x @ weight.T + bias, then SwiGLU or a residual, for x of [T, K] and weights of [N, K].

`cpu/product.py` has the kernels. Only AMX's tiles are left to oneDNN, which PyTorch has.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.cpu.instructions import uses_amx
from zoo.kernels.cpu.launch import fp32, in_dtype, run
from zoo.kernels.cpu.product import Inputs
from zoo.kernels.ops.swiglu.cpu import swiglu
from zoo.kernels.quantized import Matrix, contiguous

_FEWEST_ROWS_FOR_AMX = 33  # Decode steps stay with zoo's kernels, which replay without Python.


def _suits_amx(x: Tensor, weights: Sequence[Matrix]) -> bool:
    is_bfloat16 = all(isinstance(tensor, Tensor) and tensor.dtype == torch.bfloat16 for tensor in (x, *weights))
    return len(x) >= _FEWEST_ROWS_FOR_AMX and is_bfloat16 and uses_amx()


def _by_onednn(
    x: Tensor, weights: Sequence[Any], biases: Sequence[Tensor] | None, gated: bool, residual: Tensor | None
) -> tuple[Tensor, ...]:
    outs = [F.linear(x, weight, biases[i].to(x.dtype) if biases else None) for i, weight in enumerate(weights)]
    outs = [swiglu(*outs)] if gated else outs
    return tuple(outs) if residual is None else (outs[0].add_(residual),)


def project(
    x: Tensor, weights: Sequence[Matrix], biases: Sequence[Tensor] | None = None,
    *, activation: str | None = None, residual: Tensor | None = None, round_for_bits: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    if _suits_amx(x, weights):
        return _by_onednn(x, weights, biases, activation is not None, residual)
    inputs, count, products = Inputs(x, round_for_bits), 2 if activation else 1, []
    for i in range(0, len(weights), count):
        bias = fp32(torch.cat(tuple(biases)) if activation else biases[i]).contiguous() if biases else None
        products.append(inputs.prepare(list(map(contiguous, weights[i : i + count])), bias, residual))
    run(*(launch for _, launch in products))
    return tuple(in_dtype(out, x.dtype) for out, _ in products)
