"""Causal depthwise convolution: out[t, c] = silu(sum over w of weight[c, 0, w] * x[t - (W - 1) + w, c]).

x and out are [T, C], weight is [C, 1, W], and a segment's state is its last W - 1 inputs, [W - 1, C].

One program owns ROWS tokens of one segment and COLUMNS channels. Inputs before the segment's first token come from its
ancestors' tokens and, before those, from their root's initial state. So no program has to wait for another.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.masks import masked
from zoo.kernels.gpu.ragged import find_block
from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.layout import Segments, States, block_slots, state_tensors, unit_stride
from zoo.kernels.ops.swiglu.gpu import sigmoid


@triton.jit
def _follow_ancestors(
    starts: tl.tensor, parents: tl.tensor, segment: tl.tensor, token: tl.tensor, position: tl.tensor, reach: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Put the ancestors' rows into `token` where `position` is negative, going back `reach` tokens or to the root.

    Also returns how many tokens the visited ancestors have, and the oldest of them, which is `segment` if none was.
    """
    inherited = tl.zeros_like(segment)
    parent = tl.load(parents + segment)
    while (parent >= 0) & (inherited < reach):
        segment = parent
        end = tl.load(starts + segment + 1)
        token = tl.where(position < -inherited, end.to(tl.int64) + position + inherited, token)
        inherited += end - tl.load(starts + segment)
        parent = tl.load(parents + segment)
    return token, inherited, segment


@triton.jit(do_not_specialize=["segments"])
def _convolve(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, starts: tl.tensor, parents: tl.tensor,
    initial: tl.tensor, final: tl.tensor, read: tl.tensor, write: tl.tensor, snapshots: tl.tensor,
    stride: tl.tensor, segments: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    if ROWS == 1:  # Every segment is one token.
        segment, first_row = tl.program_id(0), 0
    else:
        segment, first_row = find_block(starts, segments, tl.program_id(0), ROWS)
    start = tl.load(starts + segment).to(tl.int64)
    length = tl.load(starts + segment + 1) - start
    if first_row >= length:
        return
    row = first_row + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < length) & (channel < CHANNELS)
    if read is not None:
        read_slot = tl.load(read + segment).to(tl.int64)
        write_slot = tl.load(write + segment).to(tl.int64)

    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        position = row + tap - (TAPS - 1)  # Of this tap's input. It is negative before the segment's first token.
        token = start + position
        inherited = 0  # The tokens of the ancestors that this tap reaches.
        if parents is not None and tap < TAPS - 1:
            token, inherited, oldest = _follow_ancestors(
                starts, parents, segment, token, position, TAPS - 1 - tap - first_row
            )
            if read is not None:
                read_slot = tl.load(read + oldest).to(tl.int64)
        values = tl.load(x + token * stride + channel, mask & (position >= -inherited), 0.0).to(tl.float32)
        if read is not None and tap < TAPS - 1:
            read_offsets = ((read_slot + 1) * (TAPS - 1) + position + inherited) * CHANNELS + channel
            values += tl.load(initial + read_offsets, masked(mask & (position < -inherited), read_slot >= 0), 0.0)
        acc += values * tl.load(weight + channel * TAPS + tap, channel < CHANNELS, 0.0).to(tl.float32)
        if read is not None and tap > 0:  # The inputs of taps 1 to W - 1 are the state after this token.
            # `0 * row` broadcasts the offsets to the shape of the tile.
            write_offsets = (write_slot * (TAPS - 1) + tap - 1 + 0 * row) * CHANNELS + channel
            tl.store(final + write_offsets, values, masked(mask & (row == length - 1), write_slot >= 0))
        if snapshots is not None and tap > 0:
            tl.store(snapshots + ((start + row) * (TAPS - 1) + tap - 1) * CHANNELS + channel, values, mask)
    tl.store(out + (start + row) * CHANNELS + channel, acc * sigmoid(acc), mask)


def causal_conv(
    x: Tensor, weight: Tensor, segments: Segments, *, states: States | None = None, snapshots: Tensor | None = None
) -> Tensor:
    x = unit_stride(x)
    channels, _, taps = weight.shape
    out = x.new_empty(x.shape)
    # Both tiles give each thread eight values, which in 16 bits are one 16-byte load.
    rows, columns, warps = (1, 256, 1) if segments.longest == 1 else (16, 128, 8)
    launch_with_best_warps(
        _convolve, (len(segments) if rows == 1 else block_slots(segments, rows), triton.cdiv(channels, columns)), warps,
        x, weight.contiguous(), out, segments.starts, segments.parents if segments.has_parents else None,
        *state_tensors(states), snapshots, x.stride(0), len(segments), write_slots=states.write if states else None,
        CHANNELS=channels, TAPS=taps, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return out
