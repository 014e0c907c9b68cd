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

from zoo.kernels import ExpertWeights
from zoo.models.config import Config, ExpertLayout
from zoo.models.layers.weights import Owner, Weighted


def stack_shapes(config: Config, layout: ExpertLayout) -> dict[str, tuple[int, ...]]:
    assert config.moe
    count, inner, width = config.moe.num_experts, config.moe.moe_intermediate_size, config.hidden_size
    if layout == "transposed":
        return {"gate_up_proj": (count, width, 2 * inner), "down_proj": (count, inner, width)}
    return {"gate_up_proj": (count, 2 * inner, width), "down_proj": (count, width, inner)}


class StackedExperts(Owner):
    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter

    def __init__(self, config: Config, layout: ExpertLayout) -> None:
        super().__init__()
        self.transposed = layout == "transposed"
        self.own(**stack_shapes(config, layout))

    def weights(self) -> ExpertWeights:
        gate_up, down = (stack.mT if self.transposed else stack for stack in (self.gate_up_proj, self.down_proj))
        gate, up = gate_up.chunk(2, dim=1)
        return ExpertWeights(gate, up, down)


class SeparateExperts(nn.ModuleList):
    def __init__(self, count: int, width: int, inner: int) -> None:
        shapes = {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}
        super().__init__(
            nn.ModuleDict({name: Weighted(*shape) for name, shape in shapes.items()}) for _ in range(count)
        )

    def weights(self) -> ExpertWeights:
        return ExpertWeights(*(_Matrices(self, name) for name in ("gate_proj", "up_proj", "down_proj")))


class _Matrices(Sequence[Tensor]):
    """One matrix of every expert, looked up on demand: a token needs eight of hundreds."""

    def __init__(self, experts: Any, name: str) -> None:
        self._experts, self._name = experts, name

    def __len__(self) -> int:
        return len(self._experts)

    def __getitem__(self, index: Any) -> Any:
        return self._experts[index][self._name].weight
