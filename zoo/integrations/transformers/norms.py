"""transformers' RMS norms on zoo's kernels. Each returns the dtype that the layer it replaces would."""

from typing import Any

import torch
from torch import Tensor

from zoo import kernels
from zoo.errors import UnsupportedError
from zoo.integrations.transformers.forwards import Site

SILU = ("silu", "swish")  # transformers has two names for it.


def plain(norm: Any, site: Site, hidden_states: Tensor) -> Tensor:
    x = hidden_states.to(torch.promote_types(hidden_states.dtype, norm.weight.dtype))
    return kernels.rms_norm.using(site.backend)(x, norm.weight, norm.variance_epsilon)


def zero_centered(norm: Any, site: Site, x: Tensor) -> Tensor:
    stream_width = getattr(norm, "group_size", None)  # Only Qwen4 has it.
    if stream_width is None:
        return kernels.rms_norm.using(site.backend)(x, norm.weight, norm.eps, zero_centered=True)
    streams = x.unflatten(-1, (-1, stream_width))
    return kernels.stream_norm.using(site.backend)(streams, norm.weight, norm.eps).flatten(-2)


def check_gated(name: str, norm: Any) -> None:
    if norm.activation not in (*SILU, "sigmoid"):
        raise UnsupportedError(f"{name} gates with {norm.activation}, and zoo's kernels have only silu and sigmoid")


def gated(norm: Any, site: Site, hidden_states: Tensor, gate: Tensor) -> Tensor:
    rms_norm = kernels.rms_norm.using(site.backend)
    gate = gate.to(hidden_states.dtype)
    if norm.activation in SILU:
        return rms_norm(hidden_states, norm.weight, norm.variance_epsilon, gate=gate)
    normalised = rms_norm(hidden_states, norm.weight, norm.variance_epsilon)
    return kernels.output_gate.using(site.backend)(normalised, gate)
