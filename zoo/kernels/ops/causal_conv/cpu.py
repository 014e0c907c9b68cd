"""Causal depthwise convolution: out[t, c] = silu(sum over w of weight[c, 0, w] * x[t - (W - 1) + w, c]).

x and out are [T, C], weight is [C, 1, W], and a segment's state is its last W - 1 inputs, [W - 1, C].

One program owns `_CHANNELS` channels of one segment, and keeps the last W inputs in a ring buffer. A child segment
fills the ring from its ancestors' last tokens, so it does not have to wait for their programs.
"""

import math

from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect_state_slots
from zoo.kernels.cpu.ancestors import token_before
from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import LANES, Pointer, at, fill, given, inline, load, scratch, sigmoid, store, transpose
from zoo.kernels.cpu.tile import clear, copy
from zoo.kernels.layout import Segments, States, state_tensors, unit_stride

_CHANNELS = 192
_MAX_TAPS = 16  # A multiple of LANES, because the weights are transposed in LANES x LANES squares.
_RING_SIZE = _MAX_TAPS * _CHANNELS


@inline
def _store_state(ring: Pointer, newest: int, taps: int, state: Pointer, channels: int, count: int) -> None:
    """Copy the ring's last W - 1 inputs to `state`, oldest first."""
    for i in range(taps - 1):
        copy(at(ring, (newest + 2 + i) % taps * _CHANNELS), at(state, i * channels), count)


@kernel
def _convolve(
    program: int, x: Pointer, weight: Pointer, out: Pointer, starts: Pointer, parents: Pointer,
    initial: Pointer, final: Pointer, read: Pointer, write: Pointer, snapshots: Pointer,
    stride: int, channels: int, taps: int,
) -> None:  # fmt: skip
    segment, block = divmod(program, (channels + _CHANNELS - 1) // _CHANNELS)
    first_channel = block * _CHANNELS
    state_size = (taps - 1) * channels
    count = min(_CHANNELS, channels - first_channel)
    ring = scratch(_RING_SIZE)  # [W, _CHANNELS]
    weights = scratch(_RING_SIZE)  # [W, _CHANNELS]
    for c in range(0, count, LANES):
        for tap in range(0, taps, LANES):
            square = at(weight, (first_channel + c) * taps + tap)
            transpose(square, taps, count - c, taps - tap, at(weights, tap * _CHANNELS + c), _CHANNELS)

    # The window is filled from its end. If the ancestors are too short, the rest comes from the root's initial state.
    ancestor, inherited_row, inherited = segment, int(starts[segment]), 0
    while inherited < taps - 1 and (inherited_row > starts[ancestor] or parents[ancestor] >= 0):
        ancestor, inherited_row = token_before(starts, parents, ancestor, inherited_row)
        inherited += 1
        copy(at(x, inherited_row * stride + first_channel), at(ring, (taps - 1 - inherited) * _CHANNELS), count)
    slot = int(read[ancestor]) if given(read) else -1
    for i in range(taps - 1 - inherited):
        if slot >= 0:
            offset = slot * state_size + (inherited + i) * channels + first_channel
            copy(at(initial, offset), at(ring, i * _CHANNELS), count)
        else:
            clear(at(ring, i * _CHANNELS), count)

    newest = taps - 2
    for token in range(starts[segment], starts[segment + 1]):
        newest = (newest + 1) % taps
        copy(at(x, token * stride + first_channel), at(ring, newest * _CHANNELS), count)
        for c in range(0, count, LANES):
            acc = fill(0.0)
            row = newest
            for tap in range(taps):
                row = row + 1 if row + 1 < taps else 0
                acc += load(weights, tap * _CHANNELS + c, LANES) * load(ring, row * _CHANNELS + c, count - c)
            store(out, token * channels + first_channel + c, acc * sigmoid(acc), count - c)
        if given(snapshots):
            _store_state(ring, newest, taps, at(snapshots, token * state_size + first_channel), channels, count)
    if given(write) and write[segment] >= 0:
        _store_state(ring, newest, taps, at(final, write[segment] * state_size + first_channel), channels, count)


def causal_conv(
    x: Tensor, weight: Tensor, segments: Segments, *, states: States | None = None, snapshots: Tensor | None = None
) -> Tensor:
    x_fp32 = unit_stride(fp32(x))
    channels, _, taps = weight.shape
    if taps > _MAX_TAPS:
        raise KernelError(f'the cpu kernels take up to {_MAX_TAPS} taps, not {taps}; use kernels="reference"')
    expect_state_slots(states)
    out = x_fp32.new_empty(x.shape)
    _convolve[len(segments) * math.ceil(channels / _CHANNELS)](
        x_fp32, weight.contiguous(), out, segments.starts, segments.parents, *state_tensors(states), snapshots,
        x_fp32.stride(0), channels, taps,
    )  # fmt: skip
    return out.to(x.dtype)
