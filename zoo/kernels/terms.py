"""What a fused product can do besides multiplying: a norm before it, and an adapter's term after it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Norm:
    """The arguments of `rms_norm`."""

    weight: Tensor
    eps: float
    zero_centered: bool = False


@dataclass(frozen=True)
class Factors:
    """LoRA's term, scale * (x @ A.T) @ B.T. For experts, both are stacks."""

    A: Tensor  # [rank, K]
    B: Tensor  # [N, rank]
    scale: float
