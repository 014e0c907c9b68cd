"""Normalisation layers."""

import torch.nn.functional as F
from torch import Tensor, nn

from zoo.kernels import fusions
from zoo.kernels.table import Kernels
from zoo.kernels.terms import Norm
from zoo.models.layers.split import WHOLE
from zoo.models.layers.weights import WeightOwner


class RMSNorm(WeightOwner):
    """RMS normalisation of [..., width], times a weight.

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
        if x.dim() != 2:
            rows = [tensor.reshape(-1, x.shape[-1]) for tensor in (x, gate) if tensor is not None]
            return RMSNorm.forward(self, *rows).view(x.shape)
        return self.kernels.rms_norm(x, self.weight, self.eps, zero_centered=self.zero_centered, gate=gate)

    def _as_term(self) -> Norm:
        """This norm as an argument of a fusion."""
        return Norm(self.weight, self.eps, self.zero_centered)


class LayerNorm(WeightOwner):
    weight: nn.Parameter
    bias: nn.Parameter

    def __init__(self, width: int, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.add_weight("weight", (width,), split=WHOLE)
        self.add_weight("bias", (width,), split=WHOLE)

    def forward(self, x: Tensor) -> Tensor:
        if self.kernels.can_fuse(x):
            return fusions.layer_norm(x, self.weight, self.bias, 1e-6)
        return F.layer_norm(x, self.weight.shape, self.weight.to(x.dtype), self.bias.to(x.dtype), eps=1e-6).to(x.dtype)
