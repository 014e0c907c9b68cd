"""The gradients of silu(conv(x)) for x [T, C], with each segment's first state [W - 1, C] before its tokens.

One program owns `_CHANNELS` channels of one segment. Each token's sum is formed again, and its gradient is added to the
W inputs that made it.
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
def _row(tokens: Pointer, state: Pointer, index: int, channels: int) -> Pointer:
    """`tokens` points at a segment's first row, and `state` past its state's last, which negative indices reach."""
    return at(tokens if index >= 0 else state, index * channels)


@kernel
def _gradients(
    program: int, x: Pointer, by_tap: Pointer, initial: Pointer, grad: Pointer, of_final: Pointer,
    of_x: Pointer, of_taps: Pointer, of_initial: Pointer, starts: Pointer, channels: int, taps: int,
) -> None:  # fmt: skip
    segment, block = divmod(program, (channels + _CHANNELS - 1) // _CHANNELS)
    first, length = block * _CHANNELS, int(starts[segment + 1] - starts[segment])
    count, own = min(_CHANNELS, channels - first), starts[segment] * channels + first
    past_state = (segment + 1) * (taps - 1) * channels + first
    inputs, state, results, state_results = (
        at(x, own),
        at(initial, past_state),
        at(of_x, own),
        at(of_initial, past_state),
    )
    weights, shares = at(by_tap, first), at(of_taps, segment * taps * channels + first)
    for index in range(1 - taps, length):  # The last inputs are the final state.
        if index > length - taps:
            copy(
                at(of_final, past_state + (index - length) * channels),
                _row(results, state_results, index, channels),
                count,
            )
        else:
            clear(_row(results, state_results, index, channels), count)
    for token in range(length):
        for c in range(0, count, LANES):
            left, value = count - c, fill(0.0)
            for tap in range(taps):
                source = _row(inputs, state, token + tap + 1 - taps, channels)
                value += load(weights, tap * channels + c, left) * load(source, c, left)
            incoming = load(grad, own + token * channels + c, left) * silu_and_slope(value)[1]
            for tap in range(taps):
                index, place = token + tap + 1 - taps, tap * channels + c
                source, target = _row(inputs, state, index, channels), _row(results, state_results, index, channels)
                store(shares, place, load(shares, place, left) + incoming * load(source, c, left), left)
                store(target, c, load(target, c, left) + incoming * load(weights, place, left), left)


def gradients(
    x: Tensor, weight: Tensor, initial: Tensor, grad: Tensor, of_final: Tensor, segments: Segments
) -> tuple[Tensor, Tensor, Tensor]:
    x, (channels, _, taps) = fp32(x).contiguous(), weight.shape
    of_x, shares, of_initial = (
        x.new_empty(x.shape),
        x.new_zeros(len(segments), taps, channels),
        x.new_empty(initial.shape),
    )
    _gradients[len(segments) * math.ceil(channels / _CHANNELS)](
        x, fp32(weight[:, 0].T).contiguous(), initial, fp32(grad), of_final, of_x, shares, of_initial, segments.starts,
        channels, taps,
    )  # fmt: skip
    return of_x, shares.sum(0).T[:, None], of_initial
