import torch
from torch import Tensor

from zoo.kernels.contract import expect


def stream_norm(streams: Tensor, weight: Tensor, eps: float, *, scale: float = 1.0) -> Tensor:
    """RMS normalisation of each residual stream by itself, times (1 + weight) * scale, computed in fp32.

    streams: [T, C, H]; weight: [C * H], so each stream has its own. Returns [T, C, H] in the streams' dtype.
    """
    wide = streams.float()
    normalised = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normalised * (1 + weight.float().view(streams.shape[1:])) * scale).to(streams.dtype)


def check(streams: Tensor, weight: Tensor, eps: float, *, scale: float = 1.0) -> None:
    expect("streams", streams, None, None, None)
    expect("weight", weight, streams.shape[1] * streams.shape[2])
