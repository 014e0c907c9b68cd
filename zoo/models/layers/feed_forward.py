"""The second half of a block: one SwiGLU network, or a router and many."""

from torch import Tensor, nn

from zoo.kernels.table import Kernels
from zoo.models.batch import Batch
from zoo.models.config import Config, MoeConfig
from zoo.models.layers.experts import SeparateExperts, StackedExperts
from zoo.models.layers.weights import Linear, add, project, project_swiglu, untouched


class MLP(nn.Module):
    def __init__(self, width: int, inner: int, kernels: Kernels, bias: bool = False) -> None:
        super().__init__()
        self.kernels = kernels
        self.gate_proj = Linear(width, inner, kernels, bias)
        self.up_proj = Linear(width, inner, kernels, bias)
        self.down_proj = Linear(inner, width, kernels, bias)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return add(residual, self.down_proj, project_swiglu(x, self.gate_proj, self.up_proj, self.kernels))


class SparseMoeBlock(nn.Module):
    """Each token goes to its top k experts and, in Qwen3.5, through a gate to one that all tokens share."""

    def __init__(self, config: Config, moe: MoeConfig, kernels: Kernels) -> None:
        super().__init__()
        self.moe, self.kernels, width = moe, kernels, config.hidden_size
        self.gate = Linear(width, moe.num_experts, kernels)
        self.experts = (
            SeparateExperts(moe.num_experts, width, moe.moe_intermediate_size, kernels)
            if moe.layout == "separate"
            else StackedExperts(config, moe.layout, kernels)
        )
        if moe.shared_expert_intermediate_size:
            self.shared_expert = MLP(width, moe.shared_expert_intermediate_size, kernels)
            self.shared_expert_gate = Linear(width, 1, kernels)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.moe.shared_expert_intermediate_size:
            logits, shared_gate = project(x, [self.gate, self.shared_expert_gate], self.kernels)
            shared = self.shared_expert(x)
        else:
            logits, shared_gate, shared = self.gate(x), None, None
        shares, chosen = self.kernels.route(logits, self.moe.num_experts_per_tok, renormalize=self.moe.norm_topk_prob)
        if untouched(self.experts):
            return self.experts(x, chosen, shares, shared=shared, shared_gate=shared_gate, residual=residual)
        out = self.experts(x, chosen, shares)
        if shared is not None and shared_gate is not None:
            out = out + shared * shared_gate.sigmoid()
        return out if residual is None else out + residual


def feed(hidden: Tensor, mlp: nn.Module, x: Tensor, batch: Batch) -> Tensor:
    """hidden + mlp(x)."""
    if batch.routing is not None and isinstance(mlp, SparseMoeBlock):
        batch.routing.setdefault(mlp, mlp.gate(x))  # Under checkpointing, the block runs twice.
    return add(hidden, mlp, x)


def feed_forward(config: Config, kernels: Kernels, index: int) -> nn.Module:
    if config.moe and index in config.moe.layers:
        return SparseMoeBlock(config, config.moe, kernels)
    return MLP(config.hidden_size, config.intermediate_size, kernels, config.mlp_bias)
