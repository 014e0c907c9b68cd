"""The second half of a block: one SwiGLU network, or a router and many."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from zoo.kernels import fusions
from zoo.kernels.quantized import Matrix, storage
from zoo.kernels.table import Kernels
from zoo.models.batch import Batch
from zoo.models.config import Config, MoeConfig
from zoo.models.layers.branch import Branch, add_residual
from zoo.models.layers.experts import SeparateExperts, StackedExperts
from zoo.models.layers.linear import Linear, can_fuse, project, project_swiglu
from zoo.models.layers.norms import RMSNorm
from zoo.models.layers.split import WHOLE, Split
from zoo.models.layers.weights import Role, active_adapter, weight_of
from zoo.models.revision import is_untouched


class MLP(Branch):
    takes_norm = True

    def __init__(
        self, width: int, inner: int, kernels: Kernels, bias: bool = False, noun: str = "feed-forward channels"
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self.working_width = 4 * inner
        role, by_outputs, by_inputs = Role.FEED_FORWARD, Split.by_outputs(inner, noun), Split.by_inputs(inner, noun)
        linear = partial(Linear, kernels=kernels, role=role, bias=bias)
        self.gate_proj = linear(width, inner, split=by_outputs, sensitivity=2)
        self.up_proj = linear(width, inner, split=by_outputs, sensitivity=4)
        self.down_proj = linear(inner, width, split=by_inputs, sensitivity=4, fed_by=("gate_proj", "up_proj"))

    def compute(self, x: Tensor, residual: Tensor | None = None, norm: RMSNorm | None = None) -> Tensor:
        hidden = project_swiglu(x, self.gate_proj, self.up_proj, self.kernels, norm)
        return add_residual(residual, self.down_proj, hidden)


def _bare_matrices(mlp: Any, x: Tensor) -> list[Matrix]:
    """Gate, up and down of a SwiGLU network that is no more than they are, for a fusion. Otherwise none."""
    if type(mlp) is not MLP or not (is_untouched(mlp) and MLP._is_as_declared()) or mlp.kernels.quantize_activations:
        return []
    layers = [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    if not all(is_untouched(layer) and layer.bias is None and active_adapter(layer) is None for layer in layers):
        return []
    matrices = [weight_of(layer) for layer in layers]
    return matrices if can_fuse(x, layers) and storage(matrices[0]) == storage(matrices[1]) else []


class SparseMoeBlock(Branch):
    """Each token goes to its top k experts and, in Qwen3.5, through a gate to one that all tokens share."""

    takes_norm = True

    def __init__(self, config: Config, moe: MoeConfig, kernels: Kernels) -> None:
        super().__init__()
        width, shared_width = config.hidden_size, moe.shared_expert_intermediate_size
        self.moe = moe
        self.kernels = kernels
        routed_width = moe.num_experts_per_tok * 3 * (width + moe.moe_intermediate_size)
        self.working_width = routed_width + 4 * shared_width + 3 * moe.num_experts
        self.gate = Linear(width, moe.num_experts, kernels, role=Role.ROUTER, split=WHOLE)
        self.experts = (
            SeparateExperts(moe.num_experts, width, moe.moe_intermediate_size, kernels)
            if moe.layout == "separate"
            else StackedExperts(config, moe.layout, kernels)
        )
        if shared_width:
            self.shared_expert = MLP(width, shared_width, kernels, noun="channels of the shared expert")
            self.shared_expert_gate = Linear(width, 1, kernels, role=Role.OTHER, split=WHOLE, precise=True)

    def compute(self, x: Tensor, residual: Tensor | None = None, norm: RMSNorm | None = None) -> Tensor:
        is_fused = self.kernels.can_fuse(x) and is_untouched(self.experts) and can_fuse(x, [self.experts])
        factors = self.experts.adapters_factors() if is_fused else None
        if norm and factors is None:
            x, norm = norm(x), None
        shared = shared_gate = None
        shared_expert: list[Matrix] = []
        if self.moe.shared_expert_intermediate_size:
            logits, shared_gate = project(x, [self.gate, self.shared_expert_gate], norm)
            shared_expert = _bare_matrices(self.shared_expert, x) if factors else []
            shared = None if shared_expert else add_residual(None, self.shared_expert, x, norm=norm)
        else:
            (logits,) = project(x, [self.gate], norm)
        shares, chosen = self.kernels.route(logits, self.moe.num_experts_per_tok, renormalize=self.moe.norm_topk_prob)
        if factors:
            return fusions.experts(
                x, self.experts.weights(), shares, chosen, shared=shared, shared_gate=shared_gate, residual=residual,
                norm=norm._as_term() if norm else None, shared_expert=shared_expert, factors=factors,
            )  # fmt: skip
        if is_untouched(self.experts):
            return self.experts(x, chosen, shares, shared=shared, shared_gate=shared_gate, residual=residual)
        out = self.experts(x, chosen, shares)
        if shared is not None and shared_gate is not None:
            out = out + shared * shared_gate.sigmoid()
        return out if residual is None else out + residual


def feed_forward(config: Config, kernels: Kernels, index: int) -> Branch:
    """The feed-forward branch of block `index`: experts if the config gives it any, and else a SwiGLU network."""
    if config.moe and index in config.moe.layers:
        return SparseMoeBlock(config, config.moe, kernels)
    return MLP(config.hidden_size, config.intermediate_size, kernels, config.mlp_bias)


def add_feed_forward(
    residual: Tensor | None, mlp: nn.Module, x: Tensor, batch: Batch, *, norm: nn.Module | None = None
) -> Tensor:
    """`add_residual` for a feed-forward branch. It also leaves a router's logits in the batch, for the balance loss."""
    if batch.routing is not None and isinstance(mlp, SparseMoeBlock):
        x, norm = x if norm is None else norm(x), None
        batch.routing.setdefault(mlp, mlp.gate(x))  # Under checkpointing, the block runs twice.
    return add_residual(residual, mlp, x, norm=norm)
