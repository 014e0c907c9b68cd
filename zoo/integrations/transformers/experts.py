"""transformers' routers and experts on zoo's kernels. The experts enter through its `ExpertsInterface`.

Weights are read from the module at every call, because peft swaps in their sum with an adapter just for that call.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.moe import ExpertsInterface

from zoo import kernels
from zoo.errors import UnsupportedError
from zoo.integrations.transformers import projections
from zoo.integrations.transformers.expert_stacks import Stack
from zoo.integrations.transformers.forwards import Site, autocast_input
from zoo.kernels.ops.experts.op import mix

_IMPLEMENTATION = "zoo"


@dataclass(frozen=True)
class _SelectingConfig:
    """Stands in for the config on one module of experts, which asks it for the name of its implementation.

    The model's own config is not changed, because other models may share it, and new ones are built from it.
    """

    original: Any
    site: Site
    _experts_implementation = _IMPLEMENTATION

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("__"):  # `copy` and `pickle` ask before the fields are set.
            raise AttributeError(name)
        return getattr(self.original, name)


def check(name: str, experts: Any) -> None:
    if not isinstance(experts.act_fn, (nn.SiLU, SiLUActivation)):
        raise UnsupportedError(f"{name} uses {type(experts.act_fn).__name__}, and zoo's experts have only SiLU")
    if experts._is_expert_parallel:
        raise UnsupportedError(f"{name} is divided among devices, which zoo's experts in transformers cannot be")


def select_zoo(experts: Any, site: Site) -> None:
    deselect_zoo(experts)
    experts.config = _SelectingConfig(experts.config, site)


def deselect_zoo(module: Any) -> None:
    if isinstance(vars(module).get("config"), _SelectingConfig):
        module.config = module.config.original


def route(router: Any, site: Site, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, and each token's shares and experts."""
    logits = projections.multiply(site, hidden_states.reshape(-1, router.hidden_dim), router.weight)
    renormalize = getattr(router, "norm_topk_prob", True)  # The families without this setting always do.
    shares, chosen = kernels.route.using(site.backend)(logits, router.top_k, renormalize=renormalize)
    return logits, shares.to(logits.dtype), chosen.long()


def _run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if not isinstance(experts.config, _SelectingConfig):
        raise UnsupportedError("zoo's experts are chosen with zoo.integrations.transformers.patch(model), not by name")
    site = experts.config.site
    check(site.name, experts)
    x, shares, chosen = autocast_input(hidden_states), top_k_weights.float(), top_k_index.int()
    gate_up, down = Stack.read(experts, "gate_up_proj"), Stack.read(experts, "down_proj")
    inputs = x, shares, gate_up.weight, down.weight
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if not (needs_gradient or gate_up.factors or down.factors):
        gate_weight, up_weight = gate_up.weight.chunk(2, dim=1)
        weights = kernels.ExpertWeights(gate_weight, up_weight, down.weight)
        return kernels.experts.using(site.backend)(x, weights, shares, chosen).to(hidden_states.dtype)

    # Gate and up are one product here. As two, their weights' gradients would be joined in a copy of the whole stack.
    def run(rows: Tensor, counts: Tensor) -> Tensor:
        gate, up = gate_up.multiply(site.backend, rows, counts).chunk(2, dim=1)
        return down.multiply(site.backend, kernels.swiglu.using(site.backend)(gate, up), counts)

    return mix(run, len(down.weight), x, shares, chosen).to(hidden_states.dtype)


# On import, so that it has also happened in a process that only unpickles a patched model.
ExpertsInterface.register(_IMPLEMENTATION, _run_experts)
