"""out = x * sigmoid(gate), all of [T, heads, D]. One program owns `_HEADS` heads of one token."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.layout import unit_stride
from zoo.kernels.ops.swiglu.gpu import sigmoid

_HEADS = 4  # Of 256 values: four warps, each thread loading 16 bytes.


@triton.jit
def _gate(
    x: tl.tensor, gate: tl.tensor, out: tl.tensor, stride: tl.tensor, head_stride: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, HEAD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, DIM_BLOCK)[None, :]
    head = tl.program_id(1).to(tl.int64) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    place, inside = (token * HEADS + head) * DIM + d, (head < HEADS) & (d < DIM)
    share = sigmoid(tl.load(gate + token * stride + head * head_stride + d, inside, 0.0).to(tl.float32))
    tl.store(out + place, tl.load(x + place, inside, 0.0).to(tl.float32) * share, inside)


def output_gate(x: Tensor, gate: Tensor) -> Tensor:
    (tokens, heads, dim), out, gate = x.shape, x.new_empty(x.shape), unit_stride(gate)
    launch(
        _gate, (tokens, triton.cdiv(heads, _HEADS)), x.contiguous(), gate, out, gate.stride(0), gate.stride(1),
        HEADS=heads, DIM=dim, HEAD_BLOCK=_HEADS, DIM_BLOCK=triton.next_power_of_2(dim),
    )  # fmt: skip
    return out
