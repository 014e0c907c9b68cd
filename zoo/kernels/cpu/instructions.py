"""Which instructions the CPU kernels multiply with."""

import torch

from zoo.kernels.cpu import dot_products, processor
from zoo.kernels.cpu.simd import LANES


def uses_amx() -> bool:
    return processor.has("amx-bf16") and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def describe_instructions() -> str:
    bfloat16 = "vdpbf16ps" if dot_products.HAS_BFLOAT16 else "widened to fp32"
    if uses_amx():
        bfloat16 = f"AMX through oneDNN, and for few tokens {bfloat16}"
    name = processor.runnable_sets()[-1] if processor.runnable_sets() else "generic"
    return f"{name}; fp32: {LANES} lanes; integers: {dot_products.INTEGER_INSTRUCTION}; bfloat16: {bfloat16}"
