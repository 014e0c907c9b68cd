"""The gradients of silu(conv(x)) for x [T, C], with each segment's first state [W - 1, C] before its tokens.

One program of either kernel owns ROWS rows of one segment and COLUMNS channels. The first forms each sum again, and
leaves its gradient and a share of the weight's. The second gathers for each input the W sums that it went into.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.layout import Segments, block_slots
from zoo.kernels.ops.swiglu.gpu_backward import silu_and_slope

_ROWS, _COLUMNS = 32, 64


@triton.jit
def _inputs(
    x: tl.tensor, state: tl.tensor, index: tl.tensor, channel: tl.tensor, inside: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """`x` points at a segment's first row, and `state` past its state's last, which negative indices reach."""
    place = index.to(tl.int64) * CHANNELS + channel
    return tl.load(x + place, inside & (index >= 0), 0.0).to(tl.float32) + tl.load(
        state + place, inside & (index < 0), 0.0
    )


@triton.jit(do_not_specialize=["blocks"])
def _of_sums(
    x: tl.tensor, weight: tl.tensor, initial: tl.tensor, grad: tl.tensor, of_sums: tl.tensor, shares: tl.tensor,
    starts: tl.tensor, blocks: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    segment, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    start = tl.load(starts + segment).to(tl.int64)
    length = tl.load(starts + segment + 1) - start
    if block * ROWS >= length:
        return
    row, channels = block * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    channel, own, state = channels[None, :], x + start * CHANNELS, initial + (segment + 1) * (TAPS - 1) * CHANNELS
    inside, sums = (row < length) & (channel < CHANNELS), tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        factor = tl.load(weight + channel * TAPS + tap, channel < CHANNELS, 0.0).to(tl.float32)
        sums += _inputs(own, state, row + tap + 1 - TAPS, channel, inside, CHANNELS) * factor
    place = (start + row) * CHANNELS + channel
    incoming = tl.load(grad + place, inside, 0.0).to(tl.float32) * silu_and_slope(sums)[1]
    tl.store(of_sums + place, incoming, inside)
    for tap in tl.static_range(TAPS):
        share = tl.sum(incoming * _inputs(own, state, row + tap + 1 - TAPS, channel, inside, CHANNELS), 0)
        tl.store(
            shares + ((start // ROWS + segment + block) * CHANNELS + channels) * TAPS + tap, share, channels < CHANNELS
        )


@triton.jit(do_not_specialize=["blocks"])
def _of_inputs(
    of_sums: tl.tensor, weight: tl.tensor, of_final: tl.tensor, of_x: tl.tensor, of_initial: tl.tensor,
    starts: tl.tensor, blocks: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    segment, first = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * ROWS + 1 - TAPS
    start = tl.load(starts + segment).to(tl.int64)
    length = tl.load(starts + segment + 1) - start
    if first >= length:
        return
    index, channel = first + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, in_state = (
        (index < length) & (channel < CHANNELS),
        ((segment + 1) * (TAPS - 1) + index) * CHANNELS + channel,
    )
    result = tl.load(of_final + in_state - length * CHANNELS, inside & (index > length - TAPS), 0.0)
    for tap in tl.static_range(TAPS):
        row = index + TAPS - 1 - tap
        incoming = tl.load(of_sums + (start + row) * CHANNELS + channel, inside & (row >= 0) & (row < length), 0.0)
        result += incoming * tl.load(weight + channel * TAPS + tap, channel < CHANNELS, 0.0).to(tl.float32)
    tl.store(of_x + (start + index) * CHANNELS + channel, result, inside & (index >= 0))
    tl.store(of_initial + in_state, result, inside & (index < 0))


def gradients(
    x: Tensor, weight: Tensor, initial: Tensor, grad: Tensor, of_final: Tensor, segments: Segments
) -> tuple[Tensor, Tensor, Tensor]:
    weight, (channels, _, taps) = weight.contiguous(), weight.shape
    of_sums, of_x, of_initial = x.new_empty(x.shape), x.new_empty(x.shape), initial.new_empty(initial.shape)
    shares = x.new_zeros(block_slots(segments, _ROWS), *weight.shape, dtype=torch.float32)
    blocks = triton.cdiv(segments.longest + taps - 1, _ROWS)
    grid = len(segments) * blocks, triton.cdiv(channels, _COLUMNS)
    sizes = {"CHANNELS": channels, "TAPS": taps, "ROWS": _ROWS, "COLUMNS": _COLUMNS, "num_warps": 8}
    launch(_of_sums, grid, x.contiguous(), weight, initial, grad, of_sums, shares, segments.starts, blocks, **sizes)
    launch(_of_inputs, grid, of_sums, weight, of_final, of_x, of_initial, segments.starts, blocks, **sizes)
    return of_x, shares.sum(0), of_initial
