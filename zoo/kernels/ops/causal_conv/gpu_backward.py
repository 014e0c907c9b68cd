"""The backward pass of out = silu(z), with z[t] = sum over w of weight[w] * x[t - (W - 1) + w] in each channel.

    dz = dout * silu'(z)     dx[t - (W - 1) + w] += dz[t] * weight[w]     dweight[w] += dz[t] * x[t - (W - 1) + w]

x is [T, C]. A segment's initial state [W - 1, C] holds its inputs at negative t, and its final state the last W - 1.
One program of either kernel owns ROWS rows of one segment and COLUMNS channels. `_of_sums` recomputes z, and writes dz
and a partial sum of dweight. `_of_inputs` gathers each input's gradient from the W rows of dz that the input fed.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.ragged import find_block
from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.layout import Segments, block_slots
from zoo.kernels.ops.swiglu.gpu_backward import silu_and_slope

_ROWS, _COLUMNS = 32, 64


@triton.jit
def _load_inputs(
    x: tl.tensor, state_end: tl.tensor, position: tl.tensor, channel: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """The inputs at `position` in the segment at `x`. Negative positions count back from its initial state's end."""
    offsets = position.to(tl.int64) * CHANNELS + channel
    from_tokens = tl.load(x + offsets, mask & (position >= 0), 0.0).to(tl.float32)
    from_state = tl.load(state_end + offsets, mask & (position < 0), 0.0)
    return from_tokens + from_state


@triton.jit(do_not_specialize=["segments"])
def _of_sums(
    x: tl.tensor, weight: tl.tensor, initial: tl.tensor, grad_out: tl.tensor,
    grad_z: tl.tensor, weight_partials: tl.tensor, starts: tl.tensor, segments: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    segment, first_row = find_block(starts, segments, tl.program_id(0), ROWS)
    segment = segment.to(tl.int64)
    start = tl.load(starts + segment).to(tl.int64)
    length = tl.load(starts + segment + 1) - start
    if first_row >= length:
        return
    row = first_row + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    channel = channels[None, :]
    segment_x = x + start * CHANNELS
    state_end = initial + (segment + 1) * (TAPS - 1) * CHANNELS
    mask = (row < length) & (channel < CHANNELS)
    z = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        tap_weight = tl.load(weight + channel * TAPS + tap, channel < CHANNELS, 0.0).to(tl.float32)
        z += _load_inputs(segment_x, state_end, row + tap + 1 - TAPS, channel, mask, CHANNELS) * tap_weight
    offsets = (start + row) * CHANNELS + channel
    dz = tl.load(grad_out + offsets, mask, 0.0).to(tl.float32) * silu_and_slope(z)[1]
    tl.store(grad_z + offsets, dz, mask)
    for tap in tl.static_range(TAPS):
        dweight = tl.sum(dz * _load_inputs(segment_x, state_end, row + tap + 1 - TAPS, channel, mask, CHANNELS), 0)
        slot = tl.program_id(0).to(tl.int64)
        tl.store(weight_partials + (slot * CHANNELS + channels) * TAPS + tap, dweight, channels < CHANNELS)


@triton.jit(do_not_specialize=["segments"])
def _of_inputs(
    grad_z: tl.tensor, weight: tl.tensor, grad_final: tl.tensor, grad_x: tl.tensor, grad_initial: tl.tensor,
    starts: tl.tensor, segments: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    segment, first_row = find_block(starts, segments, tl.program_id(0), ROWS, TAPS - 1)
    segment = segment.to(tl.int64)
    first_position = first_row + 1 - TAPS
    start = tl.load(starts + segment).to(tl.int64)
    length = tl.load(starts + segment + 1) - start
    if first_position >= length:
        return
    position = first_position + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (position < length) & (channel < CHANNELS)
    state_offsets = ((segment + 1) * (TAPS - 1) + position) * CHANNELS + channel
    # The last W - 1 inputs are also the final state, so they start with its gradient.
    dx = tl.load(grad_final + state_offsets - length * CHANNELS, mask & (position > length - TAPS), 0.0)
    for tap in tl.static_range(TAPS):
        row = position + TAPS - 1 - tap
        dz = tl.load(grad_z + (start + row) * CHANNELS + channel, mask & (row >= 0) & (row < length), 0.0)
        dx += dz * tl.load(weight + channel * TAPS + tap, channel < CHANNELS, 0.0).to(tl.float32)
    tl.store(grad_x + (start + position) * CHANNELS + channel, dx, mask & (position >= 0))
    tl.store(grad_initial + state_offsets, dx, mask & (position < 0))


def gradients(
    x: Tensor, weight: Tensor, initial: Tensor, grad_out: Tensor, grad_final: Tensor, segments: Segments
) -> tuple[Tensor, Tensor, Tensor]:
    weight = weight.contiguous()
    channels, _, taps = weight.shape
    grad_z = x.new_empty(x.shape)
    grad_x = x.new_empty(x.shape)
    grad_initial = initial.new_empty(initial.shape)
    weight_partials = x.new_zeros(block_slots(segments, _ROWS), *weight.shape, dtype=torch.float32)
    across, layout = triton.cdiv(channels, _COLUMNS), (segments.starts, len(segments))
    constants: dict[str, Any] = {"CHANNELS": channels, "TAPS": taps, "ROWS": _ROWS, "COLUMNS": _COLUMNS}
    launch_with_best_warps(
        _of_sums, (block_slots(segments, _ROWS), across), 8,
        x.contiguous(), weight, initial, grad_out, grad_z, weight_partials, *layout, **constants,
    )  # fmt: skip
    slots_with_states = (segments.tokens + len(segments) * (taps - 1)) // _ROWS + len(segments)
    launch_with_best_warps(
        _of_inputs,
        (slots_with_states, across),
        8,
        grad_z,
        weight,
        grad_final,
        grad_x,
        grad_initial,
        *layout,
        **constants,
    )
    return grad_x, weight_partials.sum(0), grad_initial
