"""The block types of GGUF files, under llama.cpp's names. Each block has its own scales inside it."""

from functools import partial

from zoo.kernels.format import register_packing
from zoo.kernels.packing import Bits, Integers, Packing, SixBits

UNEVEN_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # e2m1, times two

_small = partial(Packing, 32, group=32, factor_at=0)
_large = partial(Packing, 256)
_with_minima = partial(
    _large, group=32, factor_at=0, minimum_at=2, group_scales=SixBits(4, 0), group_minima=SixBits(4, 1)
)

PACKINGS = {
    "q8_0": _small(34, Integers(Bits(2, 8, 32), signed=True)),
    "q4_0": _small(18, Integers(Bits(2, 4, 16), zero=8)),
    "q4_1": _small(20, Integers(Bits(4, 4, 16)), minimum_at=2),
    "q5_0": _small(22, Integers(Bits(6, 4, 16), Bits(2, 1), zero=16)),
    "q5_1": _small(24, Integers(Bits(8, 4, 16), Bits(4, 1)), minimum_at=2),
    "iq4_nl": _small(18, Integers(Bits(2, 4, 16)), levels=UNEVEN_LEVELS),
    "mxfp4": _small(17, Integers(Bits(1, 4, 16)), levels=DOUBLED_FLOAT4, factor_is_exponent=True),
    "q2_k": _large(
        84, Integers(Bits(16, 2, 32)), group=16, factor_at=80, group_scales=Integers(Bits(0, 4, 16)),
        minimum_at=82, group_minima=Integers(Bits(0, 4, 16, skip=16)),
    ),
    "q3_k": _large(
        110, Integers(Bits(32, 2, 32), Bits(0, 1, 32), zero=4), group=16, factor_at=108,
        group_scales=Integers(Bits(96, 4, 8), Bits(104, 2, 4), zero=32),
    ),
    "q4_k": _with_minima(144, Integers(Bits(16, 4, 32))),
    "q5_k": _with_minima(176, Integers(Bits(48, 4, 32), Bits(16, 1, 32))),
    "q6_k": _large(
        210, Integers(Bits(0, 4, 64), Bits(128, 2, 32), zero=32), group=16, factor_at=208,
        group_scales=Integers(Bits(192, 8, 16), signed=True),
    ),
    "iq4_xs": _large(
        136, Integers(Bits(8, 4, 16)), levels=UNEVEN_LEVELS, group=32, factor_at=0,
        group_scales=Integers(Bits(4, 4), Bits(2, 2), zero=32),
    ),
}  # fmt: skip

for _name, _packing in PACKINGS.items():
    register_packing(_name, _packing)
