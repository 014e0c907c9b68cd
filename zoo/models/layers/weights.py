"""The few layer types that own weights. Weights keep their stored dtype; outputs take the activations'."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.kernels.table import Kernels


def hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


class Branch(nn.Module):
    """A module that can add a `residual` in its last kernel. While hooked it does not, so hooks see its own output."""

    def __call__(self, *args: Any, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return super().__call__(*args)
        if hooked(self):
            return residual + super().__call__(*args)
        return super().__call__(*args, residual=residual)


class Weighted(nn.Module):
    """A weight, and perhaps a bias for its first axis. Both start frozen."""

    bias: nn.Parameter | None

    def __init__(self, *shape: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape), requires_grad=False)
        self.register_parameter("bias", nn.Parameter(torch.empty(shape[0]), requires_grad=False) if bias else None)
        self._initialise(0.02)

    def allocate(self, device: torch.device, dtype: torch.dtype, std: float) -> None:
        """Replace the parameters with fresh random ones."""
        for name, old in list(self.named_parameters(recurse=False)):
            setattr(self, name, nn.Parameter(torch.empty(old.shape, device=device, dtype=dtype), requires_grad=False))
        self._initialise(std)

    def _initialise(self, std: float) -> None:
        if self.weight.is_meta:  # Nothing to fill, and trying imports PyTorch's compiler.
            return
        if self.weight.dim() == 1:
            self.weight.fill_(1)
        else:
            self.weight.normal_(std=std)
        if self.bias is not None:
            self.bias.zero_()

    def extra_repr(self) -> str:
        return f"{list(self.weight.shape)}, bias={self.bias is not None}"


class Linear(Weighted, Branch):
    def __init__(self, inputs: int, outputs: int, kernels: Kernels, bias: bool = False) -> None:
        super().__init__(outputs, inputs, bias=bias)
        self.kernels = kernels

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.kernels.project(x, [self.weight], _biases([self]), residual=residual)[0]


def _biases(layers: Sequence[Linear]) -> list[Tensor] | None:
    return [bias for layer in layers if (bias := layer.bias) is not None] or None


def _fusable(layers: Sequence[Linear]) -> bool:
    """One launch reads the weights without calling their layers, which would skip a hook or a replacement."""
    return all(type(layer) is Linear and not hooked(layer) for layer in layers)


def project(x: Tensor, layers: Sequence[Linear], kernels: Kernels) -> Sequence[Tensor]:
    """Each layer applied to x."""
    if _fusable(layers):
        return kernels.project(x, [layer.weight for layer in layers], _biases(layers))
    return [layer(x) for layer in layers]


def project_swiglu(x: Tensor, gate: Linear, up: Linear, kernels: Kernels) -> Tensor:
    """silu(gate(x)) * up(x)."""
    if kernels.fuses_swiglu and _fusable([gate, up]):
        return kernels.project(x, [gate.weight, up.weight], _biases([gate, up]), activation="swiglu")[0]
    return kernels.swiglu(*project(x, [gate, up], kernels))


class Embedding(Weighted):
    """Activations begin here, so this layer decides their dtype."""

    activations: Tensor

    def __init__(self, count: int, width: int) -> None:
        super().__init__(count, width)
        # Holds only a dtype, as a buffer so that `model.to(dtype)` changes it.
        self.register_buffer("activations", torch.empty(0), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight).to(self.activations.dtype)


class RMSNorm(Weighted):
    def __init__(self, width: int, eps: float, kernels: Kernels) -> None:
        super().__init__(width)
        self.eps, self.kernels = eps, kernels

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)


class LayerNorm(Weighted):
    bias: nn.Parameter

    def __init__(self, width: int) -> None:
        super().__init__(width, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight.to(x.dtype), self.bias.to(x.dtype), eps=1e-6)


class PatchProjection(Weighted):
    def __init__(self, shape: tuple[int, ...], kernels: Kernels) -> None:
        super().__init__(*shape, bias=True)
        self.kernels = kernels

    def forward(self, patches: Tensor) -> Tensor:
        return self.kernels.patch_embed(patches, self.weight, self.bias)
