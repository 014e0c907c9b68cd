"""Projections and the token embedding. Weights keep their stored dtype, and outputs take that of the activations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.kernels.quantized import map_parts, storage
from zoo.kernels.table import Kernels
from zoo.models.layers.split import WHOLE, Split
from zoo.models.layers.weights import Declaration, Role, WeightOwner, active_adapter, adapted, weight_of
from zoo.models.revision import is_untouched


class Linear(WeightOwner):
    """x [T, inputs] times a weight [outputs, inputs], plus a bias.

    `role` tells LoRA and quantisation what it is for, and `split` tells a mesh how to divide it. A `precise` one is
    never quantised.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    bias_share = 1.0  # On a mesh, each rank that gives a term of the output adds this much of the bias.

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernels: Kernels,
        *,
        role: Role,
        split: Split | None = None,
        bias: bool = False,
        precise: bool = False,
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self._declare("weight", (outputs, inputs), Declaration(split, precise, Role(role)))
        if bias:
            self.add_weight("bias", (outputs,), split=WHOLE if split and split.gives_term else split)
        else:
            self.register_parameter("bias", None)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[T, outputs], plus `residual` if it is given."""
        return adapted(self, x, _multiply(x, [self], residual=residual)[0])

    def extra_repr(self) -> str:
        """The weight's shape, and whether there is a bias."""
        return f"{list(weight_of(self).shape)}, bias={self.bias is not None}"


def _multiply(x: Tensor, layers: Sequence[Linear], **epilogue: Any) -> tuple[Tensor, ...]:
    biases = []
    for layer in layers:
        if (bias := layer.bias) is not None:
            biases.append(bias if layer.bias_share == 1 else bias * layer.bias_share)
    weights = [weight_of(layer) for layer in layers]
    return layers[0].place.project(layers[0].kernels, x, weights, biases or None, **epilogue)


def _can_share_a_kernel(layers: Sequence[Linear]) -> bool:
    return all(map(is_untouched, layers)) and len({(id(layer.place), layer.bias is None) for layer in layers}) == 1


def project(x: Tensor, layers: Sequence[Linear]) -> list[Tensor]:
    """Apply several `Linear` layers to the same x, in one kernel unless one of them is hooked or replaced."""
    if not _can_share_a_kernel(layers):
        return [layer(x) for layer in layers]
    return [adapted(layer, x, out) for layer, out in zip(layers, _multiply(x, layers), strict=True)]


def project_swiglu(x: Tensor, gate: Linear, up: Linear, kernels: Kernels) -> Tensor:
    """silu(gate(x)) * up(x)."""
    is_plain = _can_share_a_kernel([gate, up]) and active_adapter(gate) is None and active_adapter(up) is None
    if kernels.fuses_swiglu and is_plain and storage(weight_of(gate)) == storage(weight_of(up)):
        return _multiply(x, [gate, up], activation="swiglu")[0]
    return kernels.swiglu(*project(x, [gate, up]))


class Embedding(WeightOwner):
    """Activations begin here, so this layer decides their dtype and their device."""

    weight: nn.Parameter
    activations: Tensor
    bias = None  # For code that treats it like the head that it may be tied to.

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self._declare("weight", (count, width), Declaration(WHOLE, role=Role.EMBEDDING))
        # It holds no values. As a buffer, it follows `model.to`.
        self.register_buffer("activations", torch.empty(0), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        table = weight_of(self)
        if table is None:
            raise InputError("the checkpoint has no token embedding, so the model takes inputs_embeds and no ids")
        if isinstance(table, Tensor):
            rows = self.place.rows(ids, table)
        else:
            codes: Any = map_parts(lambda part: part[ids.flatten()], table)
            rows = codes.dequantize().view(*ids.shape, -1)
        return adapted(self, ids, rows.to(self.activations.device, self.activations.dtype))

    def extra_repr(self) -> str:
        return "" if self.weight is None else str(list(weight_of(self).shape))
