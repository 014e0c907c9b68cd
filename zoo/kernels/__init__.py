"""zoo's ops, for use in any PyTorch model.

Calling an op runs the tuned kernel for its tensors' device. `op.using("reference")` gives its plain PyTorch
definition, and `op.using("triton")` or `op.using("cpu")` one backend.
"""

from zoo.kernels.layout import Pages, PageTable, Segments
from zoo.kernels.table import attention, paged_attention, patch_embed, project, rms_norm, rotary, swiglu

__all__ = [
    "PageTable",
    "Pages",
    "Segments",
    "attention",
    "paged_attention",
    "patch_embed",
    "project",
    "rms_norm",
    "rotary",
    "swiglu",
]
