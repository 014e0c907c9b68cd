"""The sizes of the blocks that have a mixture of experts."""

from dataclasses import dataclass
from typing import Literal

from zoo.fields import Fields

ExpertLayout = Literal["separate", "fused", "transposed", "stacked"]


@dataclass(frozen=True)
class MoeConfig:
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int  # 0 for no shared expert
    norm_topk_prob: bool
    layers: frozenset[int]  # the blocks that have experts; the others are dense
    router_aux_loss_coef: float
    layout: ExpertLayout  # how the experts are stored: see layers/experts.py


def read_moe(text: Fields, depth: int, layout: ExpertLayout) -> MoeConfig:
    count = text.integer("num_local_experts" if "num_local_experts" in text else "num_experts")
    top_k = text.integer("num_experts_per_tok")
    if top_k > count:
        text.refuse("num_experts_per_tok", f"at most the {count} experts")
    step = text.integer("decoder_sparse_step", 1)
    return MoeConfig(
        num_experts=count,
        num_experts_per_tok=top_k,
        moe_intermediate_size=text.integer("moe_intermediate_size"),
        shared_expert_intermediate_size=text.integer("shared_expert_intermediate_size", least=0),
        norm_topk_prob=text.flag("norm_topk_prob", False),
        layers=frozenset(range(step - 1, depth, step)) - frozenset(text.integers("mlp_only_layers")),
        router_aux_loss_coef=text.number("router_aux_loss_coef", 0.001, zero=True),
        layout=layout,
    )
