"""The few layer types that own weights. Weights keep their stored dtype; outputs take the activations'."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import _global_backward_hooks, _global_forward_hooks, _global_forward_pre_hooks

from zoo.errors import InputError
from zoo.kernels import Segments, States
from zoo.kernels.quantized import Matrix, Quantized, parts, storage
from zoo.kernels.table import Kernels

SCALES = "_scale_inv"  # After a weight's name, as in the published FP8 checkpoints.
_FP8 = torch.float8_e4m3fn


def changed(module: nn.Module) -> bool:
    """Whether this one module is hooked or patched."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in vars(module)


def untouched(module: nn.Module) -> bool:
    """Whether a kernel may do this module's work without calling it: it is zoo's own, unpatched and unhooked."""
    if _global_forward_hooks or _global_forward_pre_hooks or _global_backward_hooks or changed(module):
        return False
    # By the function's globals, which `functools.wraps` does not copy.
    return getattr(type(module).forward, "__globals__", {}).get("__name__", "").startswith("zoo.")


def add(residual: Tensor | None, branch: nn.Module, *args: Any) -> Tensor:
    """residual + branch(*args), with the sum in the branch's last kernel if nobody is watching the branch."""
    if residual is None:
        return branch(*args)
    return branch(*args, residual=residual) if untouched(branch) else residual + branch(*args)


class Adaptable(nn.Module):
    """A module whose output its child `adapter`, if it has one, adds to."""

    @property
    def active_adapter(self) -> Any:
        adapter: Any = self._modules.get("adapter")
        return adapter if adapter is not None and adapter.enabled else None

    def adapt(self, x: Tensor, out: Tensor) -> Tensor:
        return out if (adapter := self.active_adapter) is None else adapter(x, out)


class WeightOwner(Adaptable):
    """A module with parameters of its own. They start frozen."""

    _depths: Mapping[str, int] = {}  # of the weights that are quantised

    def matrix(self, name: str = "weight") -> Matrix:
        values = getattr(self, name)
        return Quantized(values, getattr(self, name + SCALES), self._depths[name]) if name in self._depths else values

    def hold(self, name: str, weight: Matrix) -> None:
        """Codes and scales become buffers, which nothing trains."""
        if name in self._depths:
            del self._buffers[name], self._buffers[name + SCALES]
            self._depths = {other: depth for other, depth in self._depths.items() if other != name}
            self.register_parameter(name, None)
        if isinstance(weight, Tensor):
            setattr(self, name, weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, False))
            return
        delattr(self, name)
        self.register_buffer(name, weight.values)
        self.register_buffer(name + SCALES, weight.scales)
        self._depths = {**self._depths, name: weight.depth}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` moves codes and scales, and does not cast them."""
        fixed = {id(part) for name in self._depths for part in parts(self.matrix(name))}
        return super()._apply(lambda x: x.to(fn(x.new_empty(0)).device) if id(x) in fixed else fn(x), recurse)

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch cannot unpickle float8."""
        narrow = {name: x.view(torch.uint8) for name, x in self._buffers.items() if x is not None and x.dtype == _FP8}
        return {**super().__getstate__(), "_buffers": self._buffers | narrow, "_narrow": list(narrow)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_buffers"] |= {name: state["_buffers"][name].view(_FP8) for name in state.pop("_narrow")}
        super().__setstate__(state)

    def own(self, **shapes: tuple[int, ...] | None) -> None:
        for name, shape in shapes.items():
            self.register_parameter(
                name, None if shape is None else nn.Parameter(torch.empty(shape), requires_grad=False)
            )
        self._initialise(0.02)

    def allocate(self, device: torch.device, dtype: torch.dtype, std: float) -> None:
        """Replace the parameters with fresh random ones."""
        for name, old in list(self.named_parameters(recurse=False)):
            setattr(self, name, nn.Parameter(torch.empty(old.shape, device=device, dtype=dtype), requires_grad=False))
        self._initialise(std)

    def _initialise(self, std: float) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            if not parameter.is_meta:  # There is nothing to fill, and trying imports PyTorch's compiler.
                self.fill(name, parameter, std)

    def fill(self, name: str, parameter: Tensor, std: float) -> None:
        if parameter.dim() > 1:
            parameter.normal_(std=std)
        else:
            parameter.fill_(name == "weight")


class Weighted(WeightOwner):
    """A weight, and perhaps a bias for its first axis."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, *shape: int, bias: bool = False) -> None:
        super().__init__()
        self.own(weight=shape, bias=shape[:1] if bias else None)

    def extra_repr(self) -> str:
        return "" if self.weight is None else f"{list(self.matrix().shape)}, bias={self.bias is not None}"


class Linear(Weighted):
    def __init__(self, inputs: int, outputs: int, kernels: Kernels, bias: bool = False) -> None:
        super().__init__(outputs, inputs, bias=bias)
        self.kernels = kernels

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.adapt(x, self.kernels.project(x, [self.matrix()], _biases([self]), residual=residual)[0])


def _biases(layers: Sequence[Linear]) -> list[Tensor] | None:
    return [bias for layer in layers if (bias := layer.bias) is not None] or None


def project(x: Tensor, layers: Sequence[Linear], kernels: Kernels) -> Sequence[Tensor]:
    """Each layer applied to x."""
    if all(map(untouched, layers)):
        outs = kernels.project(x, [layer.matrix() for layer in layers], _biases(layers))
        return [layer.adapt(x, out) for layer, out in zip(layers, outs, strict=True)]
    return [layer(x) for layer in layers]


def project_swiglu(x: Tensor, gate: Linear, up: Linear, kernels: Kernels) -> Tensor:
    """silu(gate(x)) * up(x)."""
    plain = all(untouched(layer) and layer.active_adapter is None for layer in (gate, up))
    if kernels.fuses_swiglu and plain and storage(gate.matrix()) == storage(up.matrix()):
        return kernels.project(x, [gate.matrix(), up.matrix()], _biases([gate, up]), activation="swiglu")[0]
    return kernels.swiglu(*project(x, [gate, up], kernels))


class Embedding(Weighted):
    """Activations begin here, so this layer decides their dtype."""

    activations: Tensor
    fetch: Callable[[Tensor, Tensor], Tensor] = staticmethod(F.embedding)  # the rows of a table, from ids and the table

    def __init__(self, count: int, width: int) -> None:
        super().__init__(count, width)
        # Holds only a dtype, as a buffer so that `model.to(dtype)` changes it.
        self.register_buffer("activations", torch.empty(0), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        table, activations = self.matrix(), self.activations
        if table is None:
            raise InputError("the checkpoint has no token embedding, so the model takes inputs_embeds and no ids")
        if isinstance(table, Tensor):
            return self.adapt(ids, self.fetch(ids, table).to(activations.device, activations.dtype))
        rows = Quantized(table.values[ids.flatten()], table.scales[ids.flatten()], table.depth)
        return self.adapt(ids, rows.dequantize().view(*ids.shape, -1).to(activations.dtype))


class RMSNorm(Weighted):
    zero_centered = False

    def __init__(self, width: int, eps: float, kernels: Kernels) -> None:
        super().__init__(width)
        self.eps, self.kernels = eps, kernels

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps, zero_centered=self.zero_centered, gate=gate)


class ZeroCenteredRMSNorm(RMSNorm):
    """Scales by 1 + weight. The kernels form that sum in fp32: stored in bf16, it would lose most of the weight."""

    zero_centered = True

    def fill(self, name: str, parameter: Tensor, std: float) -> None:
        parameter.zero_()


class LayerNorm(Weighted):
    bias: nn.Parameter

    def __init__(self, width: int) -> None:
        super().__init__(width, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight.to(x.dtype), self.bias.to(x.dtype), eps=1e-6).to(x.dtype)


class PatchProjection(Weighted):
    def __init__(self, shape: tuple[int, ...], kernels: Kernels) -> None:
        super().__init__(*shape, bias=True)
        self.kernels = kernels

    def forward(self, patches: Tensor) -> Tensor:
        return self.adapt(patches, self.kernels.patch_embed(patches, self.weight, self.bias))


class Convolution(Weighted):
    """Causal and depthwise, followed by SiLU."""

    def __init__(self, channels: int, taps: int, kernels: Kernels) -> None:
        super().__init__(channels, 1, taps)
        self.kernels = kernels

    def forward(self, x: Tensor, segments: Segments, states: States | None, snapshots: Tensor | None = None) -> Tensor:
        return self.kernels.causal_conv(x, self.weight, segments, states=states, snapshots=snapshots)
