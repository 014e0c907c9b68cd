from torch import Tensor

from zoo.kernels.contract import expect


def write_streams(streams: Tensor, x: Tensor, gates: Tensor) -> Tensor:
    """streams + 2 * sigmoid(gates) * x, computed in fp32: how Qwen4 adds a branch's output to its residual streams.

    streams: [T, C, H]; x: [T, H]; gates: [T, C]. Returns [T, C, H].
    """
    return (streams.float() + 2 * gates.float().sigmoid()[:, :, None] * x.float()[:, None]).to(streams.dtype)


def check(streams: Tensor, x: Tensor, gates: Tensor) -> None:
    expect("streams", streams, None, None, None)
    expect("x", x, *streams.shape[::2], dtype=streams.dtype)
    expect("gates", gates, *streams.shape[:2], dtype=streams.dtype)
