import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect, expect_packed, expect_states
from zoo.kernels.layout import Segments, States
from zoo.kernels.scan import scan


def causal_conv(
    x: Tensor, weight: Tensor, segments: Segments, *, states: States | None = None, snapshots: Tensor | None = None
) -> Tensor:
    """SiLU of a causal convolution along each segment, every channel by itself, computed in fp32.

    x: [T, C]; weight: [C, 1, W], whose last tap meets the current token. Returns [T, C] in x's dtype.
    The state is the last W - 1 inputs, fp32 [W - 1, C], oldest first. A segment starts from its parent's, from
    `states`, or from zeros. `snapshots` [T, W - 1, C] is filled with the state after every token if it is given.
    """
    taps = weight[:, 0].T.float()

    def step(token: int, state: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([state, x[token, None].float()])
        return F.silu((window * taps).sum(0)), window[1:]

    return scan(step, torch.zeros_like(taps[1:]), segments, states, snapshots).to(x.dtype)


def check(
    x: Tensor, weight: Tensor, segments: Segments, *, states: States | None = None, snapshots: Tensor | None = None
) -> None:
    expect_packed("x", x, segments, None)
    expect("weight", weight, x.shape[1], 1, None)
    if weight.shape[2] < 2:
        raise KernelError("a convolution needs at least two taps")
    expect_states(states, snapshots, segments, weight.shape[2] - 1, x.shape[1])
