from torch import Tensor

from zoo.kernels.contract import expect


def read_streams(streams: Tensor, gates: Tensor) -> Tensor:
    """The sum over residual streams of streams * sigmoid(gates), computed in fp32: what a branch of Qwen4 is given.

    streams, gates: [T, C, H]. Returns [T, H].
    """
    return (streams.float() * gates.float().sigmoid()).sum(1).to(streams.dtype)


def check(streams: Tensor, gates: Tensor) -> None:
    expect("streams", streams, None, None, None)
    expect("gates", gates, *streams.shape, dtype=streams.dtype)
