"""`nn.Linear` on zoo's kernels, on the processors where PyTorch's own products are the slower ones.

On a GPU, zoo would hand a large product to cuBLAS, as PyTorch does. So there the layer runs as it did.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo import kernels
from zoo.integrations.transformers.forwards import Site, autocast_input
from zoo.kernels.cpu import processor

# With these, oneDNN also multiplies gradients in bf16, where zoo's kernels widen them.
_HAS_BFLOAT16_PRODUCTS = processor.has("avx512bf16")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def forward(linear: Any, site: Site, input: Tensor) -> Tensor:
    return multiply(site, input, linear.weight, linear.bias)


def multiply(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if not (x.is_cpu and site.backend in ("auto", "cpu") and _is_plain(weight)):
        return F.linear(x, weight, bias)
    x = autocast_input(x)
    if x.dtype == torch.bfloat16 and _HAS_BFLOAT16_PRODUCTS:
        return F.linear(x, weight, bias)
    return kernels.project.using(site.backend)(x, [weight], None if bias is None else [bias])[0]


def _is_plain(weight: Tensor) -> bool:
    """A subclass, such as a sharded or a quantised tensor, brings its own product."""
    return type(weight) in (Tensor, nn.Parameter) and weight.dtype in _DTYPES
