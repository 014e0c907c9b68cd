"""affine4, affine5 and affine6, which `quantize="int4"` mixes: codes of so many bits, in groups of 64.

A group has a scale and a zero point, and so a minimum of its own. The two share one fp16, whose last six bits serve as
the zero too. So a weight takes 4.25, 5.25 or 6.25 bits.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.format import register_packing
from zoo.kernels.packing import AFFINE_GROUP as GROUP
from zoo.kernels.packing import Beside, Bits, Integers, Packing
from zoo.kernels.quantized import Quantized, allocate

_CODES = {
    "affine4": Integers(Bits(0, 4)),
    "affine5": Integers(Bits(0, 4, 32), Bits(32, 1, 8)),
    "affine6": Integers(Bits(0, 4, 32), Bits(32, 2, 16)),
}
PACKINGS = {
    name: Packing(GROUP, GROUP * codes.width // 8, codes, group=GROUP, beside=Beside.SCALE_WITH_ZERO_INSIDE)
    for name, codes in _CODES.items()
}
for _name, _packing in PACKINGS.items():
    register_packing(_name, _packing)


def encode(weight: Tensor, name: str, importance: Tensor | None = None, feedback: Tensor | None = None) -> Quantized:
    """Round a matrix [N, K] on the CPU. `importance` [K] says how much an error in each column counts.

    With `feedback`, the upper Cholesky factor of the inverse of the inputs' second moments, later columns make up for
    the errors of earlier ones, as in GPTQ (Frantar and others, 2022).
    """
    from zoo.kernels.cpu.quantize_affine import round_groups

    packing, result = PACKINGS[name], allocate(weight.shape, name)
    padding = -weight.shape[1] % GROUP
    if feedback is not None:
        feedback = torch.block_diag(feedback, torch.eye(padding)) if padding else feedback
        importance = feedback.diagonal()[: weight.shape[1]] ** -2
    importance = F.pad(torch.ones(weight.shape[1]) if importance is None else importance.float(), (0, padding))
    remaining = F.pad(weight.detach().float(), (0, padding)).contiguous()  # A copy, which the kernel overwrites.
    codes = torch.empty(remaining.shape, dtype=torch.uint8)
    groups = remaining.shape[1] // GROUP
    if feedback is None:
        round_groups(remaining, codes, result.scales, importance, None, range(groups), packing)
    else:
        for group in range(groups):
            now, later = slice(group * GROUP, (group + 1) * GROUP), slice((group + 1) * GROUP, None)
            within = feedback[now, now].contiguous()
            round_groups(remaining, codes, result.scales, importance, within, range(group, group + 1), packing)
            remaining[:, later].addmm_(remaining[:, now], feedback[now, later], alpha=-1)
    packing.write_codes(result.values, codes)
    return result
