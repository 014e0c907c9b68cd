"""The weights of E experts, kept as the checkpoint stores them so that none is copied.

| Layout | Parameters |
| --- | --- |
| separate | `N.gate_proj.weight` and `N.up_proj.weight` [I, H], `N.down_proj.weight` [H, I] |
| fused | `gate_up_proj` [E, 2I, H], `down_proj` [E, H, I] |
| transposed | `gate_up_proj` [E, H, 2I], `down_proj` [E, I, H] |
| stacked | `gate_proj` and `up_proj` [E, I, H], `down_proj` [E, H, I] |
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor, nn

from zoo.errors import InputError
from zoo.kernels import ExpertWeights, experts
from zoo.kernels.ops.experts.op import add_to_routed, share_a_kernel
from zoo.kernels.quantized import Matrix
from zoo.kernels.table import Kernels
from zoo.kernels.terms import Factors
from zoo.models.config import Config, ExpertLayout
from zoo.models.layers.linear import Linear
from zoo.models.layers.split import Split
from zoo.models.layers.weights import Adaptable, Declaration, Place, Role, WeightOwner, active_adapter, weight_of
from zoo.models.revision import is_intercepted

STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # and what each is made of
_SENSITIVITIES = {"gate_proj": 2, "up_proj": 4, "gate_up_proj": 6, "down_proj": 4}  # as in a dense block
_NOUN = "channels of an expert"


def stack_shapes(config: Config, layout: ExpertLayout) -> dict[str, tuple[int, ...]]:
    assert config.moe
    count, inner, width = config.moe.num_experts, config.moe.moe_intermediate_size, config.hidden_size
    if layout == "stacked":
        return {**dict.fromkeys(STACKS["gate_up_proj"], (count, inner, width)), "down_proj": (count, width, inner)}
    if layout == "transposed":
        return {"gate_up_proj": (count, width, 2 * inner), "down_proj": (count, inner, width)}
    return {"gate_up_proj": (count, 2 * inner, width), "down_proj": (count, width, inner)}


class OnHost(Place):
    """Routed experts that stay in the host's memory, and run on the CPU kernels beside a model on a GPU."""

    def experts(
        self, kernels: Kernels, x: Tensor, weights: ExpertWeights, shares: Tensor, chosen: Tensor, **added: Any
    ) -> Tensor:
        run = experts.using("cpu") if kernels.choices["experts"] == "triton" else kernels.experts
        out = run(x.cpu().float(), weights, shares.cpu(), chosen.cpu()).to(x.device)
        return add_to_routed(out, **added).to(x.dtype)


class Experts(Adaptable):
    """Called with each token's chosen experts and their shares. The keywords are added in the same kernel."""

    kernels: Kernels

    def weights(self) -> ExpertWeights:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` leaves experts that are on the host as they are."""
        return self if isinstance(self.place, OnHost) else super()._apply(fn, recurse)

    def adapters_factors(self) -> Sequence[Factors | None] | None:
        """For a fusion: the adapter's terms of gate and up, and of down. None if the adapter has to be called."""
        adapter = active_adapter(self)
        return (None, None) if adapter is None else adapter.as_factors()

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor, **added: Tensor | None) -> Tensor:
        if (adapter := active_adapter(self)) is not None:
            return adapter(x, self.weights(), shares, chosen, self.kernels, **added)
        return self.place.experts(self.kernels, x, self.weights(), shares, chosen, **added)


class StackedExperts(Experts, WeightOwner):
    def __init__(self, config: Config, layout: ExpertLayout, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.transposed = layout == "transposed"
        inner = stack_shapes(config, "fused")["down_proj"][2]
        splits = {
            "gate_up_proj": Split.by_outputs(inner, _NOUN, sections=(1, 1)).along(2 if self.transposed else 1),
            **dict.fromkeys(STACKS["gate_up_proj"], Split.by_outputs(inner, _NOUN).along(1)),
            "down_proj": Split.by_inputs(inner, _NOUN).along(1 if self.transposed else 2),
        }
        for name, shape in stack_shapes(config, layout).items():
            fed_by = (".",) if name == "down_proj" else ()
            self._declare(name, shape, Declaration(splits[name], False, Role.EXPERTS, _SENSITIVITIES[name], fed_by))

    @property
    def _is_fusable(self) -> bool:
        return super()._is_fusable and share_a_kernel(self.weights())

    def weights(self) -> ExpertWeights:
        if "gate_proj" in self._declarations:
            return ExpertWeights(*(weight_of(self, name) for name in self._declarations))
        gate_up, down = (weight_of(self, name).mT if self.transposed else weight_of(self, name) for name in STACKS)
        inner = down.shape[-1]
        return ExpertWeights(gate_up.narrow(-2, 0, inner), gate_up.narrow(-2, inner, inner), down)


class SeparateExperts(Experts):
    """Its children are called "0", "1" and so on, and can be indexed."""

    reads_children_on_demand = True  # Also in a recorded step, so the thousands of them need no watching.

    def __init__(self, count: int, width: int, inner: int, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self._count = count
        by_outputs, by_inputs = Split.by_outputs(inner, _NOUN), Split.by_inputs(inner, _NOUN)
        for index in range(count):
            self[index] = nn.ModuleDict(
                {
                    "gate_proj": Linear(width, inner, kernels, role=Role.EXPERTS, split=by_outputs),
                    "up_proj": Linear(width, inner, kernels, role=Role.EXPERTS, split=by_outputs),
                    "down_proj": Linear(inner, width, kernels, role=Role.EXPERTS, split=by_inputs),
                }
            )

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
        if is_intercepted(expert) or is_intercepted(layer := expert[self._name]) or type(layer) is not Linear:
            raise InputError(
                f"one kernel runs all experts, so expert {index} cannot be hooked or replaced; use mlp.experts"
            )
        return weight_of(layer)
