"""out[i] = logits[rows[i], targets[i]] - logsumexp(logits[rows[i]]), and slopes[i] = onehot(targets[i]) - softmax.

One program owns one target. It reads its row once for the sum, and once more for the slopes. No fp32 copy is made.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.layout import unit_stride

_BLOCK = 8192


@triton.jit(do_not_specialize_on_alignment=["rows", "targets"])
def _log_probabilities(
    logits: tl.tensor, rows: tl.tensor, targets: tl.tensor, out: tl.tensor, slopes: tl.tensor, stride: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    logits += tl.load(rows + index) * stride
    target = tl.load(targets + index)
    peak = tl.full((), -1e30, tl.float32)  # Finite, since a whole block may be -inf.
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + ids, ids < SIZE, -float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(scores))
        sums = sums * tl.exp(peak - new_peak) + tl.exp(scores - new_peak)
        peak = new_peak
    log_sum = tl.log(tl.sum(sums))
    tl.store(out + index, tl.load(logits + target).to(tl.float32) - peak - log_sum)
    if slopes is not None:
        for start in range(0, SIZE, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            probabilities = tl.exp(tl.load(logits + ids, ids < SIZE, 0.0).to(tl.float32) - peak - log_sum)
            tl.store(slopes + index * SIZE + ids, tl.where(ids == target, 1.0, 0.0) - probabilities, ids < SIZE)


def log_probabilities(logits: Tensor, rows: Tensor, targets: Tensor, slopes: Tensor | None = None) -> Tensor:
    logits = unit_stride(logits)
    out, size = logits.new_empty(targets.shape, dtype=torch.float32), logits.shape[1]
    launch_with_best_warps(
        _log_probabilities, (targets.shape[0],), 8, logits, rows, targets, out, slopes,
        logits.stride(0), SIZE=size, BLOCK=min(_BLOCK, triton.next_power_of_2(size)),
    )  # fmt: skip
    return out
