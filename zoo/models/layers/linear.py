"""Projections and the token embedding. Weights keep their stored dtype, and outputs take that of the activations."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.kernels import fusions
from zoo.kernels.cpu.recording import is_recording
from zoo.kernels.quantized import columns_of, map_parts, storage
from zoo.kernels.table import Kernels
from zoo.kernels.terms import Factors
from zoo.models.layers import autocast
from zoo.models.layers.norms import RMSNorm
from zoo.models.layers.split import WHOLE, Split
from zoo.models.layers.weights import Declaration, Place, Role, WeightOwner, active_adapter, adapted, weight_of
from zoo.models.revision import is_untouched

_MOST_ROWS_WITH_FUSED_ADAPTERS = 64  # With more, launches matter little, and the vendor's library may be faster.


class Linear(WeightOwner):
    """x [T, inputs] times a weight [outputs, inputs], plus a bias.

    `role` tells LoRA and quantisation what it is for, and `split` tells a mesh how to divide it. A `precise` one is
    never quantised. `quantize="int4"` gives more bits to one of greater `sensitivity`, and rounds one better if it
    knows the sibling layers that it is `fed_by`, whose outputs multiply to make its inputs.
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
        sensitivity: float = 1,
        fed_by: tuple[str, ...] = (),
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self._declare("weight", (outputs, inputs), Declaration(split, precise, Role(role), sensitivity, fed_by))
        if bias:
            self.add_weight("bias", (outputs,), split=WHOLE if split and split.gives_term else split)
        else:
            self.register_parameter("bias", None)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[..., outputs], plus `residual` if it is given."""
        x = autocast.narrowed(x)
        if x.dim() != 2:
            rows = [tensor.reshape(-1, tensor.shape[-1]) for tensor in (x, residual) if tensor is not None]
            out = Linear.forward(self, *rows)
            return out.view(*x.shape[:-1], out.shape[1])
        return _project(x, [self], residual=residual)[0]

    def extra_repr(self) -> str:
        """The weight's shape, and whether there is a bias."""
        return f"{list(weight_of(self).shape)}, bias={self.bias is not None}"


def _project(
    x: Tensor, layers: Sequence[Linear], norm: RMSNorm | None = None,
    activation: str | None = None, residual: Tensor | None = None,
) -> Sequence[Tensor]:  # fmt: skip
    """The outputs of layers that can share a kernel, with their adapters' terms."""
    kernels, weights, biases = layers[0].kernels, [weight_of(layer) for layer in layers], []
    for layer in layers:
        if (bias := layer.bias) is not None:
            biases.append(bias if layer.bias_share == 1 else bias * layer.bias_share)
    if can_fuse(x, layers):
        factors = _factors(x, layers)
        if factors is not None:
            return fusions.project(
                x, weights, biases or None, activation=activation, residual=residual,
                norm=norm._as_term() if norm else None, factors=factors, float8_inputs=kernels.quantize_activations,
            )  # fmt: skip
        x = norm(x) if norm else x
        outs = fusions.project(
            x, weights, biases or None, residual=residual, float8_inputs=kernels.quantize_activations
        )
    else:
        x = norm(x) if norm else x
        epilogue: dict[str, Any] = {"activation": activation} if activation else {"residual": residual}
        outs = layers[0].place.project(kernels, x, weights, biases or None, **epilogue)
    return outs if activation else [adapted(layer, x, out) for layer, out in zip(layers, outs, strict=True)]


def can_fuse(x: Tensor, modules: Sequence[Any]) -> bool:
    """Whether a fusion may read the weights of these modules itself."""
    return modules[0].kernels.can_fuse(x) and all(module._is_fusable for module in modules)


def _factors(x: Tensor, layers: Sequence[Linear]) -> list[Factors | None] | None:
    """The terms of the layers' adapters for a fused product, or None if some adapter has to be called."""
    adapters = [active_adapter(layer) for layer in layers]
    factors = [None if adapter is None else adapter.as_factors() for adapter in adapters]
    is_whole = all(adapter is None or term for adapter, term in zip(adapters, factors, strict=True))
    return factors if is_whole and (x.shape[0] <= _MOST_ROWS_WITH_FUSED_ADAPTERS or not any(factors)) else None


def _can_share_a_kernel(layers: Sequence[Linear]) -> bool:
    return all(map(is_untouched, layers)) and len({(id(layer.place), layer.bias is None) for layer in layers}) == 1


def _can_apply_an_activation(x: Tensor, layers: Sequence[Linear]) -> bool:
    """Whether the product's kernel has the layers' whole outputs, with their adapters' terms."""
    if not _can_share_a_kernel(layers) or len({storage(weight_of(layer)) for layer in layers}) > 1:
        return False
    if can_fuse(x, layers):
        return _factors(x, layers) is not None
    return all(active_adapter(layer) is None for layer in layers)


def project(x: Tensor, layers: Sequence[Linear], norm: RMSNorm | None = None) -> list[Tensor]:
    """Apply several `Linear` layers to the same x, in one kernel unless one of them is hooked or replaced.

    `norm` is the one that `add_residual` has handed to a branch, and is applied to x first.
    """
    if _can_share_a_kernel(layers):
        return list(_project(x, layers, norm))
    x = norm(x) if norm else x
    return [layer(x) for layer in layers]


def project_swiglu(x: Tensor, gate: Linear, up: Linear, kernels: Kernels, norm: RMSNorm | None = None) -> Tensor:
    """silu(gate(x)) * up(x)."""
    if kernels.fuses_swiglu and _can_apply_an_activation(x, [gate, up]):
        return _project(x, [gate, up], norm, "swiglu")[0]
    return kernels.swiglu(*project(x, [gate, up], norm))


def project_gelu(x: Tensor, layer: Linear) -> Tensor:
    """GELU, in its approximation by tanh, of the layer's output."""
    if _can_apply_an_activation(x, [layer]) and can_fuse(x, [layer]):
        return _project(x, [layer], activation="gelu_tanh")[0]
    return F.gelu(layer(x), approximate="tanh")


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
        if is_recording() and type(self.place) is Place and ids.dim() == 1 and columns_of(table) is None:
            from zoo.kernels.cpu import glue

            rows = glue.embed(ids, table, self.activations.dtype)
        elif isinstance(table, Tensor):
            rows = self.place.rows(ids, table)
        else:
            codes: Any = map_parts(lambda part: self.place.rows(ids.flatten(), part), table)
            rows = codes.dequantize().view(*ids.shape, -1)
        return adapted(self, ids, rows.to(self.activations.device, self.activations.dtype))

    def extra_repr(self) -> str:
        return "" if self.weight is None else str(list(weight_of(self).shape))
