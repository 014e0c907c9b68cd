"""The gradient of the router's logits [T, E]. One program, of one warp, owns one token."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch


@triton.jit
def _gradient(
    logits: tl.tensor, shares: tl.tensor, chosen: tl.tensor, grad: tl.tensor, out: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr, K_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, expert, slot = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, K_BLOCK)
    pair, live = token * TOP_K + slot, slot < TOP_K
    share, incoming = tl.load(shares + pair, live, 0.0), tl.load(grad + pair, live, 0.0)
    along, hit = tl.sum(share * incoming), tl.load(chosen + pair, live, -1)[:, None] == expert[None, :]
    result = tl.sum(tl.where(hit, (share * (incoming - along if RENORMALIZE else incoming))[:, None], 0.0), 0)
    if not RENORMALIZE:
        scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, -float("inf")).to(tl.float32)
        weights = tl.exp(scores - tl.max(scores))
        result -= along * weights / tl.sum(weights)
    tl.store(out + token * EXPERTS + expert, result, expert < EXPERTS)


def gradient(logits: Tensor, shares: Tensor, chosen: Tensor, grad: Tensor, renormalize: bool) -> Tensor:
    (rows, experts), top_k, out = logits.shape, shares.shape[1], logits.new_empty(logits.shape)
    launch(
        _gradient, (rows,), logits.contiguous(), shares, chosen, grad, out,
        EXPERTS=experts, TOP_K=top_k, RENORMALIZE=renormalize,
        BLOCK=triton.next_power_of_2(experts), K_BLOCK=triton.next_power_of_2(top_k), num_warps=1,
    )  # fmt: skip
    return out
