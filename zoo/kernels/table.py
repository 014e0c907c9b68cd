"""Every op, and one model's choice of implementation for each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from zoo.errors import InputError, suggestion
from zoo.kernels.op import Op
from zoo.kernels.ops.attention import reference as _attention
from zoo.kernels.ops.causal_conv import reference as _causal_conv
from zoo.kernels.ops.delta_rule import reference as _delta_rule
from zoo.kernels.ops.experts import reference as _experts
from zoo.kernels.ops.grouped_project import reference as _grouped_project
from zoo.kernels.ops.output_gate import reference as _output_gate
from zoo.kernels.ops.paged_attention import reference as _paged_attention
from zoo.kernels.ops.patch_embed import reference as _patch_embed
from zoo.kernels.ops.project import reference as _project
from zoo.kernels.ops.rms_norm import reference as _rms_norm
from zoo.kernels.ops.rotary import reference as _rotary
from zoo.kernels.ops.route import reference as _route
from zoo.kernels.ops.swiglu import reference as _swiglu

attention = Op(_attention.attention, _attention.check)
causal_conv = Op(_causal_conv.causal_conv, _causal_conv.check)
delta_rule = Op(_delta_rule.delta_rule, _delta_rule.check)
experts = Op(_experts.experts, _experts.check)
grouped_project = Op(_grouped_project.grouped_project, _grouped_project.check)
output_gate = Op(_output_gate.output_gate, _output_gate.check)
paged_attention = Op(_paged_attention.paged_attention, _paged_attention.check)
patch_embed = Op(_patch_embed.patch_embed, _patch_embed.check)
project = Op(_project.project, _project.check)
rms_norm = Op(_rms_norm.rms_norm, _rms_norm.check)
rotary = Op(_rotary.rotary, _rotary.check)
route = Op(_route.route, _route.check)
swiglu = Op(_swiglu.swiglu, _swiglu.check)

OPS: dict[str, Op[..., Any]] = {name: op for name, op in list(globals().items()) if isinstance(op, Op)}

KernelChoice = str | Mapping[str, str | Callable[..., Any]]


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
    choices: Mapping[str, str | Callable[..., Any]]  # by op name: a backend, or the user's function

    @classmethod
    def choose(cls, choice: KernelChoice) -> Self:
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
        return cls(**functions, choices=choices)

    @property
    def fuses_swiglu(self) -> bool:
        """Whether the projection may apply SwiGLU itself, or would thereby bypass the one that the user chose."""
        return self.choices["swiglu"] == self.choices["project"]
