"""nvfp4: floats of four bits, a float8 scale for each 16 of them, and a factor for the whole matrix.

A block has its 16 scales and then its 256 codes. The factor is repeated for each block, so that matrices can be cut and
stacked. It is a multiplier and a divisor, since one tool multiplies and another divides, and the two round differently.
"""

import torch

from zoo.kernels.format import register_packing
from zoo.kernels.formats.gguf import DOUBLED_FLOAT4
from zoo.kernels.packing import Beside, Bits, Float8, Integers, Packing

PACKING = Packing(
    256, 144, Integers(Bits(16, 4, 16)), group=16, levels=DOUBLED_FLOAT4, group_scales=Float8(0),
    beside=Beside.MULTIPLIER_AND_DIVISOR,
)  # fmt: skip
register_packing("nvfp4", PACKING, torch.float32)
