"""The backward pass of out = silu(z), with z[t] = sum over w of weight[w] * x[t - (W - 1) + w] in each channel.

    dz = dout * silu'(z)     dx[t - (W - 1) + w] += dz[t] * weight[w]     dweight[w] += dz[t] * x[t - (W - 1) + w]

x is [T, C]. A segment's initial state [W - 1, C] holds its inputs at negative t, and its final state the last W - 1.
One program owns `_CHANNELS` channels of one segment. It recomputes z, and writes the segment's partial sum of dweight.
"""

import math

from torch import Tensor

from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import LANES, Pointer, at, fill, inline, load, store
from zoo.kernels.cpu.tile import clear, copy
from zoo.kernels.layout import Segments
from zoo.kernels.ops.swiglu.cpu_backward import silu_and_slope

_CHANNELS = 512


@inline
def _row(tokens: Pointer, state_end: Pointer, position: int, channels: int) -> Pointer:
    """The row at `position` in a segment. Negative positions count back from the end of its initial state."""
    return at(tokens if position >= 0 else state_end, position * channels)


@kernel
def _gradients(
    program: int, x: Pointer, weight_by_tap: Pointer, initial: Pointer, grad_out: Pointer, grad_final: Pointer,
    grad_x: Pointer, weight_partials: Pointer, grad_initial: Pointer, starts: Pointer, channels: int, taps: int,
) -> None:  # fmt: skip
    segment, block = divmod(program, (channels + _CHANNELS - 1) // _CHANNELS)
    first_channel = block * _CHANNELS
    length = int(starts[segment + 1] - starts[segment])
    count = min(_CHANNELS, channels - first_channel)
    x_offset = starts[segment] * channels + first_channel
    state_end_offset = (segment + 1) * (taps - 1) * channels + first_channel
    inputs = at(x, x_offset)
    state_end = at(initial, state_end_offset)
    dx = at(grad_x, x_offset)
    dstate_end = at(grad_initial, state_end_offset)
    weights = at(weight_by_tap, first_channel)
    dweight = at(weight_partials, segment * taps * channels + first_channel)
    for position in range(1 - taps, length):
        if position > length - taps:  # The last W - 1 inputs are also the final state, so they start with its gradient.
            dfinal = at(grad_final, state_end_offset + (position - length) * channels)
            copy(dfinal, _row(dx, dstate_end, position, channels), count)
        else:
            clear(_row(dx, dstate_end, position, channels), count)
    for token in range(length):
        for c in range(0, count, LANES):
            remaining = count - c
            z = fill(0.0)
            for tap in range(taps):
                x_row = _row(inputs, state_end, token + tap + 1 - taps, channels)
                z += load(weights, tap * channels + c, remaining) * load(x_row, c, remaining)
            dz = load(grad_out, x_offset + token * channels + c, remaining) * silu_and_slope(z)[1]
            for tap in range(taps):
                position = token + tap + 1 - taps
                offset = tap * channels + c
                x_row = _row(inputs, state_end, position, channels)
                dx_row = _row(dx, dstate_end, position, channels)
                store(dweight, offset, load(dweight, offset, remaining) + dz * load(x_row, c, remaining), remaining)
                store(dx_row, c, load(dx_row, c, remaining) + dz * load(weights, offset, remaining), remaining)


def gradients(
    x: Tensor, weight: Tensor, initial: Tensor, grad_out: Tensor, grad_final: Tensor, segments: Segments
) -> tuple[Tensor, Tensor, Tensor]:
    x = fp32(x).contiguous()
    channels, _, taps = weight.shape
    grad_x = x.new_empty(x.shape)
    weight_partials = x.new_zeros(len(segments), taps, channels)
    grad_initial = x.new_empty(initial.shape)
    _gradients[len(segments) * math.ceil(channels / _CHANNELS)](
        x, fp32(weight[:, 0].T).contiguous(), initial, fp32(grad_out), grad_final,
        grad_x, weight_partials, grad_initial, segments.starts, channels, taps,
    )  # fmt: skip
    return grad_x, weight_partials.sum(0).T[:, None], grad_initial
