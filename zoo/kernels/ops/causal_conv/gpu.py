"""silu of a causal depthwise convolution of x [T, C]. One program owns ROWS tokens of one segment and COLUMNS channels.

Inputs from before the segment come from its parent's tokens and then from a stored state, so no order is needed.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.masks import masked
from zoo.kernels.layout import Segments, States, state_tensors, unit_stride
from zoo.kernels.ops.swiglu.gpu import sigmoid


@triton.jit(do_not_specialize=["blocks"])
def _convolve(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, starts: tl.tensor, parents: tl.tensor,
    initial: tl.tensor, final: tl.tensor, read: tl.tensor, write: tl.tensor, snapshots: tl.tensor,
    stride: tl.tensor, blocks: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    segment, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS
    start, parent = tl.load(starts + segment).to(tl.int64), tl.load(parents + segment)
    length = tl.load(starts + segment + 1) - start
    if first >= length:
        return
    parent_end = tl.load(starts + parent + 1, parent >= 0, 0)
    parent_length = parent_end - tl.load(starts + parent, parent >= 0, 0)
    row, channel = first + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < length) & (channel < CHANNELS)
    if read is not None:
        source = tl.load(read + tl.where(parent < 0, segment, parent)).to(tl.int64)
        target = tl.load(write + segment).to(tl.int64)

    result = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        back = row + tap - (TAPS - 1)  # Counted from the segment's first token.
        token = tl.where(back >= 0, start, parent_end) + back
        values = tl.load(x + token * stride + channel, inside & (back >= -parent_length), 0.0).to(tl.float32)
        if read is not None and tap < TAPS - 1:
            stored = ((source + 1) * (TAPS - 1) + back + parent_length) * CHANNELS + channel
            values += tl.load(initial + stored, masked(inside & (back < -parent_length), source >= 0), 0.0)
        result += values * tl.load(weight + channel * TAPS + tap, channel < CHANNELS, 0.0).to(tl.float32)
        if read is not None and tap > 0:  # A token's later taps are the state after it.
            place = (target * (TAPS - 1) + tap - 1 + 0 * row) * CHANNELS + channel
            tl.store(final + place, values, masked(inside & (row == length - 1), target >= 0))
        if snapshots is not None and tap > 0:
            tl.store(snapshots + ((start + row) * (TAPS - 1) + tap - 1) * CHANNELS + channel, values, inside)
    tl.store(out + (start + row) * CHANNELS + channel, result * sigmoid(result), inside)


def causal_conv(
    x: Tensor, weight: Tensor, segments: Segments, *, states: States | None = None, snapshots: Tensor | None = None
) -> Tensor:
    x, (channels, _, taps), out = unit_stride(x), weight.shape, x.new_empty(x.shape)
    rows, columns, warps = (1, 256, 1) if segments.longest == 1 else (16, 128, 8)  # Eight values a thread.
    blocks = triton.cdiv(segments.longest, rows)
    launch(
        _convolve, (len(segments) * blocks, triton.cdiv(channels, columns)),
        x, weight.contiguous(), out, segments.starts, segments.parents, *state_tensors(states), snapshots,
        x.stride(0), blocks, CHANNELS=channels, TAPS=taps, ROWS=rows, COLUMNS=columns, num_warps=warps,
    )  # fmt: skip
    return out
