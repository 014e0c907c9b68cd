"""Unsigned codes of 4 or 8 bits in their order, with a scale and a zero point for each group of a row.

AWQ, GPTQ and compressed-tensors all come to these. A row of `scales` has each group's scale and then its zero.
"""

from zoo.kernels.format import register_packing
from zoo.kernels.packing import Beside, Bits, Integers, Packing

GROUPS = (128, 64, 32)


def format_name(bits: int, group: int) -> str:
    return f"uint{bits}_g{group}"


for _group in GROUPS:
    for _bits, _run in ((4, 1), (8, _group)):
        _codes = Integers(Bits(0, _bits, _run))
        _packing = Packing(_group, _group * _bits // 8, _codes, group=_group, beside=Beside.SCALE_AND_ZERO)
        register_packing(format_name(_bits, _group), _packing)
