"""silu of a causal depthwise convolution of x [T, C]. One program owns `_CHANNELS` channels of one segment.

The last W inputs lie in a ring. A child fills it by running over the end of its parent, so no order is needed.
"""

import math

from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect_state_slots
from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import LANES, Pointer, at, fill, given, inline, load, scratch, sigmoid, store, transpose
from zoo.kernels.cpu.tile import clear, copy
from zoo.kernels.layout import Segments, States, state_tensors, unit_stride

_CHANNELS, _MAX_TAPS = 512, 4 if LANES == 4 else 8  # The taps are transposed as one square.
_RING, _TAPS = _MAX_TAPS * _CHANNELS, LANES * _CHANNELS


@inline
def _save(ring: Pointer, newest: int, taps: int, state: Pointer, channels: int, count: int) -> None:
    for i in range(taps - 1):
        copy(at(ring, (newest + 2 + i) % taps * _CHANNELS), at(state, i * channels), count)


@kernel
def _convolve(
    program: int, x: Pointer, weight: Pointer, out: Pointer, starts: Pointer, parents: Pointer,
    initial: Pointer, final: Pointer, read: Pointer, write: Pointer, snapshots: Pointer,
    stride: int, channels: int, taps: int,
) -> None:  # fmt: skip
    segment, block = divmod(program, (channels + _CHANNELS - 1) // _CHANNELS)
    first, size, parent = block * _CHANNELS, (taps - 1) * channels, parents[segment]
    count, ring, by_tap = min(_CHANNELS, channels - first), scratch(_RING), scratch(_TAPS)
    for c in range(0, count, LANES):
        transpose(at(weight, (first + c) * taps), taps, count - c, taps, at(by_tap, c), _CHANNELS)

    slot = int(read[segment if parent < 0 else parent]) if given(read) else -1
    for i in range(taps - 1):
        if slot >= 0:
            copy(at(initial, slot * size + i * channels + first), at(ring, i * _CHANNELS), count)
        else:
            clear(at(ring, i * _CHANNELS), count)
    newest = taps - 2
    if parent >= 0:
        for token in range(max(starts[parent], starts[parent + 1] - taps), starts[parent + 1]):
            newest = (newest + 1) % taps
            copy(at(x, token * stride + first), at(ring, newest * _CHANNELS), count)

    for token in range(starts[segment], starts[segment + 1]):
        newest = (newest + 1) % taps
        copy(at(x, token * stride + first), at(ring, newest * _CHANNELS), count)
        for c in range(0, count, LANES):
            value, row = fill(0.0), newest
            for tap in range(taps):
                row = row + 1 if row + 1 < taps else 0
                value += load(by_tap, tap * _CHANNELS + c, LANES) * load(ring, row * _CHANNELS + c, count - c)
            store(out, token * channels + first + c, value * sigmoid(value), count - c)
        if given(snapshots):
            _save(ring, newest, taps, at(snapshots, token * size + first), channels, count)
    if given(write) and write[segment] >= 0:
        _save(ring, newest, taps, at(final, write[segment] * size + first), channels, count)


def causal_conv(
    x: Tensor, weight: Tensor, segments: Segments, *, states: States | None = None, snapshots: Tensor | None = None
) -> Tensor:
    wide, (channels, _, taps) = unit_stride(fp32(x)), weight.shape
    if taps > _MAX_TAPS:
        raise KernelError(f'the cpu kernels take up to {_MAX_TAPS} taps, not {taps}; use kernels="reference"')
    expect_state_slots(states)
    out = wide.new_empty(x.shape)
    _convolve[len(segments) * math.ceil(channels / _CHANNELS)](
        wide, weight.contiguous(), out, segments.starts, segments.parents, *state_tensors(states), snapshots,
        wide.stride(0), channels, taps,
    )  # fmt: skip
    return out.to(x.dtype)
