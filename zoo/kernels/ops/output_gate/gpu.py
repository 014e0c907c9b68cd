"""out = x * sigmoid(gate), where all three are [T, heads, D]. One program owns several heads of one token."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.layout import unit_stride
from zoo.kernels.ops.swiglu.gpu import sigmoid

_PROGRAM_VALUES = 1024  # With four warps, each thread loads eight values, which in 16 bits are one 16-byte load.


@triton.jit
def _gate(
    x: tl.tensor, gate: tl.tensor, out: tl.tensor, stride: tl.tensor, head_stride: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, HEAD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, DIM_BLOCK)[None, :]
    head = tl.program_id(1).to(tl.int64) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    offsets = (token * HEADS + head) * DIM + d
    mask = (head < HEADS) & (d < DIM)
    sigmoid_gate = sigmoid(tl.load(gate + token * stride + head * head_stride + d, mask, 0.0).to(tl.float32))
    tl.store(out + offsets, tl.load(x + offsets, mask, 0.0).to(tl.float32) * sigmoid_gate, mask)


def output_gate(x: Tensor, gate: Tensor) -> Tensor:
    tokens, heads, dim = x.shape
    out = x.new_empty(x.shape)
    gate = unit_stride(gate)
    dim_block = triton.next_power_of_2(dim)
    head_block = max(1, _PROGRAM_VALUES // dim_block)
    launch_with_best_warps(
        _gate, (tokens, triton.cdiv(heads, head_block)), 4,
        x.contiguous(), gate, out, gate.stride(0), gate.stride(1),
        HEADS=heads, DIM=dim, HEAD_BLOCK=head_block, DIM_BLOCK=dim_block,
    )  # fmt: skip
    return out
