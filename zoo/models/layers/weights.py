"""Modules that own weights, and what they declare about each: its role, its split, its format and its place."""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.kernels import ExpertWeights
from zoo.kernels.quantized import Matrix, Quantized, tensors_of
from zoo.kernels.table import Kernels
from zoo.models.layers import autocast
from zoo.models.layers.split import Split

SCALES = "_scale_inv"  # After a weight's name in `state_dict`, as in the published FP8 checkpoints.
COLUMNS = "_columns"
_FP8 = torch.float8_e4m3fn


class Role(enum.StrEnum):
    """What a projection is for. The first five are the groups that `add_lora` takes, and the first three its default.

    `quantize` leaves ROUTER alone, and VISION to `quantize_vision`. HEAD and EMBEDDING may get more bits than the rest.
    """

    ATTENTION = enum.auto()
    DELTA_RULE = enum.auto()
    FEED_FORWARD = enum.auto()
    EXPERTS = enum.auto()
    VISION = enum.auto()
    ROUTER = enum.auto()
    HEAD = enum.auto()
    EMBEDDING = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Declaration:
    split: Split | None  # None if the layer did not say, which a mesh refuses
    precise: bool = False  # whether rounding it would do harm
    role: Role | None = None  # of a matrix that is read through its place, and so can be quantised or streamed
    sensitivity: float = 1  # the harm of rounding the whole matrix, as a multiple of that for attention's queries
    fed_by: tuple[str, ...] = ()  # sibling layers, or "." for its own, whose outputs multiply to make its inputs


class Place:
    """Where a layer's matrices are, and how they reach the ops. Here they are ready: in memory or in a mapped file."""

    def project(
        self, kernels: Kernels, x: Tensor, weights: Sequence[Matrix], biases: Sequence[Tensor] | None, **epilogue: Any
    ) -> tuple[Tensor, ...]:
        if autocast.is_on():
            x, weights = autocast.narrowed(x), list(map(autocast.narrowed, weights))
        return kernels.project(x, weights, biases, **epilogue)

    def experts(
        self, kernels: Kernels, x: Tensor, weights: ExpertWeights, shares: Tensor, chosen: Tensor, **added: Any
    ) -> Tensor:
        if autocast.is_on():
            weights = autocast.narrowed_experts(weights)
        return kernels.experts(x, weights, shares, chosen, **added)

    def rows(self, ids: Tensor, table: Tensor) -> Tensor:
        """The rows `ids` of a table, which may also be an embedding's codes or its scales."""
        return F.embedding(ids, table) if table.numel() else table.new_empty(*ids.shape, 0)


class Adaptable(nn.Module):
    """A module whose output its child `adapter`, if it has one, adds to."""

    place = Place()

    @property
    def _is_fusable(self) -> bool:
        """Whether a fusion can read its weights as they lie."""
        return type(self.place) is Place and not any(name.endswith(COLUMNS) for name in self._buffers)


def active_adapter(module: Adaptable) -> Any:
    adapter: Any = module._modules.get("adapter")
    return adapter if adapter is not None and adapter.enabled else None


def adapted(module: Adaptable, x: Tensor, out: Tensor) -> Tensor:
    """The module's output for x, with its adapter's term."""
    return out if (adapter := active_adapter(module)) is None else adapter(x, out)


class WeightOwner(Adaptable):
    """The base of every module that has parameters of its own. It makes them with `add_weight`, frozen."""

    _declarations: Mapping[str, Declaration] = {}
    _quantized: Mapping[str, tuple[int, str]] = {}  # the depth and the format of each weight that is

    def add_weight(self, name: str, shape: Sequence[int], *, split: Split | None = None, precise: bool = False) -> None:
        """Make a parameter under the name that checkpoints give it. A `precise` vector is saved in its own dtype."""
        self._declare(name, shape, Declaration(split, precise))

    def initialize(self, name: str, parameter: Tensor, std: float) -> None:
        """Fill a new parameter for a model with random weights: a matrix with noise, and a vector with 1 or 0."""
        if parameter.dim() > 1:
            parameter.normal_(std=std)
        else:
            parameter.fill_(name == "weight")

    def _declare(self, name: str, shape: Sequence[int], declaration: Declaration) -> None:
        self._declarations = {**self._declarations, name: declaration}
        parameter = nn.Parameter(torch.empty(tuple(shape)), requires_grad=False)
        self.register_parameter(name, parameter)
        if not parameter.is_meta:  # There is nothing to fill, and trying imports PyTorch's compiler.
            self.initialize(name, parameter, 0.02)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` moves codes and scales, and does not cast them."""
        fixed = {id(part) for name in self._quantized for part in tensors_of(weight_of(self, name))}
        return super()._apply(lambda x: x.to(fn(x.new_empty(0)).device) if id(x) in fixed else fn(x), recurse)

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch cannot unpickle float8, so it travels as bytes."""
        float8 = {name: x.view(torch.uint8) for name, x in self._buffers.items() if x is not None and x.dtype == _FP8}
        return {**super().__getstate__(), "_buffers": self._buffers | float8, "_float8": list(float8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_buffers"] |= {name: state["_buffers"][name].view(_FP8) for name in state.pop("_float8")}
        super().__setstate__(state)


def weight_of(owner: WeightOwner, name: str = "weight") -> Matrix:
    """The parameter of this name, or the quantised weight that has taken its place."""
    values = getattr(owner, name)
    if name not in owner._quantized:
        return values
    return Quantized(values, getattr(owner, name + SCALES), *owner._quantized[name], owner._buffers.get(name + COLUMNS))


def set_weight(owner: WeightOwner, name: str, weight: Matrix) -> None:
    """Replace a weight by one in any format. Codes and scales become buffers, which nothing trains."""
    if name in owner._quantized:
        del owner._buffers[name], owner._buffers[name + SCALES]
        owner._buffers.pop(name + COLUMNS, None)
        owner._quantized = {other: entry for other, entry in owner._quantized.items() if other != name}
        owner.register_parameter(name, None)
    if isinstance(weight, Tensor):
        setattr(owner, name, weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, False))
        return
    delattr(owner, name)
    owner.register_buffer(name, weight.values)
    owner.register_buffer(name + SCALES, weight.scales)
    if weight.columns is not None:
        owner.register_buffer(name + COLUMNS, weight.columns)
    owner._quantized = {**owner._quantized, name: (weight.depth, weight.format)}


def declarations_of(module: nn.Module) -> Mapping[str, Declaration]:
    """What this one module has declared, by the names of its weights."""
    return module._declarations if isinstance(module, WeightOwner) else {}


def declared_weights(root: nn.Module) -> Iterator[tuple[str, Any, str, Declaration]]:
    """Each weight in a tree of modules: its full name, its owner, its attribute and its declaration."""
    for path, module in root.named_modules():
        for attribute, declaration in declarations_of(module).items():
            if getattr(module, attribute, None) is not None:
                yield f"{path}.{attribute}".lstrip("."), module, attribute, declaration
