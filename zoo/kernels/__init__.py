"""zoo's ops, for use in any PyTorch model.

Calling an op runs the tuned kernel for its tensors' device. `op.using("reference")` gives its plain PyTorch
definition, and `op.using("triton")` or `op.using("cpu")` one backend.
"""

from zoo.kernels import formats  # noqa: F401  # Registers them.
from zoo.kernels.call_shapes import (
    attention,
    causal_conv,
    delta_rule,
    experts,
    output_gate,
    patch_embed,
    project,
    read_streams,
    rms_norm,
    rotary,
    route,
    stream_norm,
    swiglu,
    write_streams,
)
from zoo.kernels.layout import ExpertWeights, Pages, PageTable, Segments, States
from zoo.kernels.quantized import Quantized, quantize
from zoo.kernels.table import grouped_project, paged_attention, pool_keys, select_keys, sparse_attention

__all__ = [
    "ExpertWeights",
    "PageTable",
    "Pages",
    "Quantized",
    "Segments",
    "States",
    "attention",
    "causal_conv",
    "delta_rule",
    "experts",
    "grouped_project",
    "output_gate",
    "paged_attention",
    "patch_embed",
    "pool_keys",
    "project",
    "quantize",
    "read_streams",
    "rms_norm",
    "rotary",
    "route",
    "select_keys",
    "sparse_attention",
    "stream_norm",
    "swiglu",
    "write_streams",
]
