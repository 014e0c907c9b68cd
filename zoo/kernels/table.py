"""Every op, and one model's choice of implementation for each."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd import forward_ad

from zoo.errors import InputError, suggestion
from zoo.kernels.library import is_traced
from zoo.kernels.op import Op
from zoo.kernels.ops.attention.op import attention
from zoo.kernels.ops.causal_conv.op import causal_conv
from zoo.kernels.ops.delta_rule.op import delta_rule
from zoo.kernels.ops.experts.op import experts
from zoo.kernels.ops.grouped_project.op import grouped_project
from zoo.kernels.ops.output_gate.op import output_gate
from zoo.kernels.ops.paged_attention.op import paged_attention
from zoo.kernels.ops.patch_embed.op import patch_embed
from zoo.kernels.ops.pool_keys.op import pool_keys
from zoo.kernels.ops.project.op import project
from zoo.kernels.ops.read_streams.op import read_streams
from zoo.kernels.ops.rms_norm.op import rms_norm
from zoo.kernels.ops.rotary.op import rotary
from zoo.kernels.ops.route.op import route
from zoo.kernels.ops.select_keys.op import select_keys
from zoo.kernels.ops.sparse_attention.op import sparse_attention
from zoo.kernels.ops.stream_norm.op import stream_norm
from zoo.kernels.ops.swiglu.op import swiglu
from zoo.kernels.ops.write_streams.op import write_streams
from zoo.kernels.rounding import FOR_ALL_INTEGERS, FOR_FEW_BITS

OPS: dict[str, Op[..., Any]] = {
    op.name: op
    for op in (
        attention, causal_conv, delta_rule, experts, grouped_project, output_gate, paged_attention,
        patch_embed, project, rms_norm, rotary, route, swiglu,
        stream_norm, read_streams, write_streams, pool_keys, select_keys, sparse_attention,
    )
}  # fmt: skip


@dataclass(frozen=True)
class Kernels:
    """The function that a model calls for each op."""

    attention: Callable[..., Tensor]
    causal_conv: Callable[..., Tensor]
    delta_rule: Callable[..., Tensor]
    experts: Callable[..., Tensor]
    grouped_project: Callable[..., Tensor]
    output_gate: Callable[..., Tensor]
    paged_attention: Callable[..., Tensor]
    patch_embed: Callable[..., Tensor]
    project: Callable[..., tuple[Tensor, ...]]
    rms_norm: Callable[..., Tensor]
    rotary: Callable[..., tuple[Tensor, Tensor]]
    route: Callable[..., tuple[Tensor, Tensor]]
    swiglu: Callable[..., Tensor]
    pool_keys: Callable[..., None] = field(default=pool_keys, kw_only=True)
    read_streams: Callable[..., Tensor] = field(default=read_streams, kw_only=True)
    select_keys: Callable[..., Tensor] = field(default=select_keys, kw_only=True)
    sparse_attention: Callable[..., Tensor] = field(default=sparse_attention, kw_only=True)
    stream_norm: Callable[..., Tensor] = field(default=stream_norm, kw_only=True)
    write_streams: Callable[..., Tensor] = field(default=write_streams, kw_only=True)
    choices: Mapping[str, str | Callable[..., Any]]  # by op name: a backend, or the user's function
    quantize_activations: bool  # whether FP8 weights meet inputs in float8, where no gradient is needed
    round_for_bits: int = field(default=0, kw_only=True)  # what its tuned products pass as that keyword

    @classmethod
    def choose(cls, choice: "KernelChoice") -> Self:
        if isinstance(choice, cls):  # The loader has chosen already.
            return choice
        if not isinstance(choice, (str, Mapping)):
            raise InputError(f"kernels must be a backend's name or a mapping by op name, not {type(choice).__name__}")
        given = {"default": choice} if isinstance(choice, str) else dict(choice)
        default = given.pop("default", "auto")
        if not isinstance(default, str):
            raise InputError('kernels["default"] must name a backend: one function cannot stand for every op')
        for name in given.keys() - OPS.keys():
            raise InputError(f"there is no op called {name!r}{suggestion(name, OPS)}; the ops are {', '.join(OPS)}")
        choices = {name: given.get(name, default) for name in OPS}
        functions = {name: OPS[name].using(how) if not callable(how) else how for name, how in choices.items()}
        return cls(**functions, choices=choices, quantize_activations=False, round_for_bits=0)

    def _rounding(self, quantize_activations: bool | None, default_bits: int = FOR_FEW_BITS) -> Self:
        """With the option of this name. The reference and users' own functions always get their inputs as they are."""
        bits = {None: default_bits, True: FOR_ALL_INTEGERS, False: 0}[quantize_activations]
        products: dict[str, Any] = {
            name: functools.partial(getattr(self, name), round_for_bits=bits)
            for name in ("project", "experts", "grouped_project")
            if self.choices[name] in ("auto", "cpu")
        }
        return replace(self, **products, quantize_activations=bool(quantize_activations), round_for_bits=bits)

    @property
    def fuses_swiglu(self) -> bool:
        """Whether the projection may apply SwiGLU itself, or would thereby bypass the one that the user chose."""
        return self.choices["swiglu"] == self.choices["project"]

    def runs_triton(self, x: Tensor) -> bool:
        """Whether every op runs zoo's Triton kernel on this tensor's device, and nothing traces the calls."""
        return not is_traced() and self._all_triton["cpu" if x.is_cpu else "gpu"]

    def _runs_cpu_kernels(self, x: Tensor) -> bool:
        """Whether every op runs zoo's CPU kernel on this tensor's device."""
        return x.is_cpu and all(how in ("auto", "cpu") for how in self.choices.values())

    def can_fuse(self, x: Tensor) -> bool:
        """Whether `fusions` may take the place of several ops. They have no gradients."""
        return self.runs_triton(x) and not torch.is_grad_enabled() and forward_ad._current_level < 0

    @functools.cached_property
    def _all_triton(self) -> dict[str, bool]:
        choices = list(self.choices.values())
        return {
            "cpu": all(how == "triton" for how in choices),
            "gpu": all(how in ("auto", "triton") for how in choices),
        }


KernelChoice = str | Mapping[str, str | Callable[..., Any]] | Kernels
