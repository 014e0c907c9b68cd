"""The gradients of `read_streams`, as `op.py` gives them. One program owns some channels of one stream of one token."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.ops.read_streams.gpu import CHANNELS, WARPS
from zoo.kernels.ops.swiglu.gpu import sigmoid


@triton.jit
def _gradients(
    streams: tl.tensor, gates: tl.tensor, grad_out: tl.tensor, grad_streams: tl.tensor, grad_gates: tl.tensor,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = row * WIDTH + columns, columns < WIDTH
    share = sigmoid(tl.load(gates + offsets, mask, 0.0).to(tl.float32))
    dx = tl.load(grad_out + row // COUNT * WIDTH + columns, mask, 0.0).to(tl.float32) * share
    tl.store(grad_streams + offsets, dx, mask)
    tl.store(grad_gates + offsets, dx * (1 - share) * tl.load(streams + offsets, mask, 0.0).to(tl.float32), mask)


def gradients(streams: Tensor, gates: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    tokens, count, width = streams.shape
    grad_streams, grad_gates = streams.new_empty(streams.shape), gates.new_empty(gates.shape)
    launch_with_best_warps(
        _gradients, (tokens * count, triton.cdiv(width, CHANNELS)), WARPS,
        streams, gates, grad_out, grad_streams, grad_gates, COUNT=count, WIDTH=width, BLOCK=CHANNELS,
    )  # fmt: skip
    return grad_streams, grad_gates
