"""Normalisation layers."""

import torch.nn.functional as F
from torch import Tensor, nn

from zoo.kernels.table import Kernels
from zoo.models.layers.split import WHOLE
from zoo.models.layers.weights import WeightOwner


class RMSNorm(WeightOwner):
    """RMS normalisation of [T, width], times a weight.

    A `zero_centered` one scales by 1 + weight. The kernels form that sum in fp32, since bf16 would lose most of the
    weight.
    """

    weight: nn.Parameter

    def __init__(self, width: int, eps: float, kernels: Kernels, *, zero_centered: bool = False) -> None:
        super().__init__()
        self.eps = eps
        self.kernels = kernels
        self.zero_centered = zero_centered
        self.add_weight("weight", (width,), split=WHOLE)

    def initialize(self, name: str, parameter: Tensor, std: float) -> None:
        """Start as a scale of 1."""
        parameter.fill_(not self.zero_centered)

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        """The normalised x, times silu(`gate`) if that is given."""
        return self.kernels.rms_norm(x, self.weight, self.eps, zero_centered=self.zero_centered, gate=gate)


class LayerNorm(WeightOwner):
    weight: nn.Parameter
    bias: nn.Parameter

    def __init__(self, width: int) -> None:
        super().__init__()
        self.add_weight("weight", (width,), split=WHOLE)
        self.add_weight("bias", (width,), split=WHOLE)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight.to(x.dtype), self.bias.to(x.dtype), eps=1e-6).to(x.dtype)
