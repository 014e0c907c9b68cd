"""The weights of E experts, kept as the checkpoint stores them so that none is copied.

| Layout | Parameters |
| --- | --- |
| separate | `N.gate_proj.weight` and `N.up_proj.weight` [I, H], `N.down_proj.weight` [H, I] |
| fused | `gate_up_proj` [E, 2I, H], `down_proj` [E, H, I] |
| transposed | `gate_up_proj` [E, H, 2I], `down_proj` [E, I, H] |
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from zoo.errors import InputError
from zoo.kernels import ExpertWeights
from zoo.kernels.quantized import Matrix
from zoo.kernels.table import Kernels
from zoo.models.config import Config, ExpertLayout
from zoo.models.layers.weights import Adaptable, Linear, WeightOwner, changed

STACKS = ("gate_up_proj", "down_proj")


def stack_shapes(config: Config, layout: ExpertLayout) -> dict[str, tuple[int, ...]]:
    assert config.moe
    count, inner, width = config.moe.num_experts, config.moe.moe_intermediate_size, config.hidden_size
    if layout == "transposed":
        return {"gate_up_proj": (count, width, 2 * inner), "down_proj": (count, inner, width)}
    return {"gate_up_proj": (count, 2 * inner, width), "down_proj": (count, width, inner)}


class Experts(Adaptable):
    """Called with each token's chosen experts and their shares. The keywords are added in the same kernel."""

    kernels: Kernels

    def weights(self) -> ExpertWeights:
        raise NotImplementedError

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor, **added: Tensor | None) -> Tensor:
        if (adapter := self.active_adapter) is not None:
            return adapter(x, self.weights(), shares, chosen, self.kernels, **added)
        return self.kernels.experts(x, self.weights(), shares, chosen, **added)


class StackedExperts(WeightOwner, Experts):
    def __init__(self, config: Config, layout: ExpertLayout, kernels: Kernels) -> None:
        super().__init__()
        self.transposed, self.kernels = layout == "transposed", kernels
        self.inner = stack_shapes(config, "fused")["down_proj"][2]
        self.own(**stack_shapes(config, layout))

    def weights(self) -> ExpertWeights:
        gate_up, down = (self.matrix(name).mT if self.transposed else self.matrix(name) for name in STACKS)
        return ExpertWeights(gate_up.narrow(-2, 0, self.inner), gate_up.narrow(-2, self.inner, self.inner), down)


class SeparateExperts(Experts):
    """Its children are called "0", "1" and so on, and can be indexed."""

    def __init__(self, count: int, width: int, inner: int, kernels: Kernels) -> None:
        shapes = {"gate_proj": (width, inner), "up_proj": (width, inner), "down_proj": (inner, width)}
        super().__init__()
        self.kernels, self._count = kernels, count
        for index in range(count):
            self[index] = nn.ModuleDict({name: Linear(*shape, kernels) for name, shape in shapes.items()})

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        return self._modules[str(range(self._count)[index])]

    def __setitem__(self, index: int, expert: nn.Module) -> None:
        self.add_module(str(range(self._count)[index]), expert)

    def weights(self) -> ExpertWeights:
        return ExpertWeights(*(_Matrices(self, name) for name in ("gate_proj", "up_proj", "down_proj")))


class _Matrices(Sequence[Matrix]):
    """One matrix of every expert, looked up on demand: a token needs eight of hundreds."""

    def __init__(self, experts: Any, name: str) -> None:
        self._experts, self._name = experts, name

    def __len__(self) -> int:
        return len(self._experts)

    def __getitem__(self, index: Any) -> Any:
        expert = self._experts[index]
        if changed(expert) or changed(layer := expert[self._name]) or type(layer) is not Linear:
            raise InputError(
                f"one kernel runs all experts, so expert {index} cannot be hooked or replaced; use mlp.experts"
            )
        return layer.matrix()
