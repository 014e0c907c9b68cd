"""Which of transformers' layers zoo can run, and finding them in a model."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from zoo.errors import UnsupportedError
from zoo.integrations.transformers import delta_net, experts, norms, packing, patch_embedding, projections
from zoo.integrations.transformers.forwards import has_foreign_forward, unpatched_type

# By the names of their folders in transformers. Within each group, the layers of one kind compute the same.
_WITH_PLAIN_NORMS = (
    "llama", "qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe",
)  # fmt: skip
_HYBRID = ("qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe")
_FAMILIES = (*_WITH_PLAIN_NORMS, *_HYBRID)

_KIND = re.compile(r"(RMSNorm|RMSNormGated|TopKRouter|Experts|GatedDeltaNet|PatchEmbed)$")  # The end of a class's name.
_HOLDS_ONE = re.compile(r"experts|gate|linear_attn|patch_embed|.*norm.*")  # The name of a child that is of such a kind.


class Layer(NamedTuple):
    name: str
    module: nn.Module
    forward: Callable[..., Any] | None  # None for experts, which transformers has a registry for


def find_layers(model: nn.Module) -> list[Layer]:
    """Every layer to patch. Raises for anything that zoo would have to skip, or would compute differently."""
    _check_family(model)
    layers: list[Layer] = []
    for name, module in model.named_modules():
        if _is_of_known_family(module):
            _check_children(name, module)
        layers += _layers_of(name, module)
    return layers


def _family(cls: type) -> str | None:
    match = re.fullmatch(r"transformers\.models\.(\w+)\.modeling_\w+", cls.__module__)
    return match[1] if match and match[1] in _FAMILIES else None


def _is_of_known_family(module: nn.Module) -> bool:
    return any(map(_family, type(module).__mro__))


def _kind(module: nn.Module) -> str | None:
    """A subclass has no kind, since it may compute something else."""
    cls = unpatched_type(module)
    match = _KIND.search(cls.__name__)
    return match[1] if match and _family(cls) else None


def _check_family(model: nn.Module) -> None:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    models = [module for module in modules if isinstance(module, PreTrainedModel)]
    if not models:
        raise UnsupportedError(f"patch takes a model of transformers, and {type(model).__name__} holds none")
    for inner in models:
        if not _is_of_known_family(inner):
            raise UnsupportedError(f"zoo cannot patch {type(inner).__name__}; it knows {', '.join(_FAMILIES)}")


def _check_children(name: str, module: nn.Module) -> None:
    """A child may be wrapped, as peft does, as long as the layer itself is inside."""
    for child_name, child in module.named_children():
        if _HOLDS_ONE.fullmatch(child_name) and not any(
            _kind(inner) or isinstance(inner, nn.LayerNorm) for inner in child.modules()
        ):
            path = f"{name}.{child_name}".lstrip(".")
            raise UnsupportedError(f"zoo cannot patch {path}, because it does not know {type(child).__name__}")


def _layers_of(name: str, module: nn.Module) -> Iterator[Layer]:
    is_hybrid = any(_family(cls) in _HYBRID for cls in type(module).__mro__)
    match _kind(module):
        case "RMSNorm":
            yield Layer(name, module, norms.zero_centered if is_hybrid else norms.plain)
        case "RMSNormGated":
            norms.check_gated(name, module)
            yield Layer(name, module, norms.gated)
        case "TopKRouter":
            yield Layer(name, module, experts.route)
        case "Experts":
            experts.check(name, module)
            yield Layer(name, module, None)
        case "GatedDeltaNet":
            delta_net.check(name, module)
            yield Layer(name, module, delta_net.forward)
        case "PatchEmbed":
            for path, convolution in patch_embedding.convolutions(name, module):
                yield Layer(path, convolution, patch_embedding.forward)
        case _ if unpatched_type(module) is nn.Linear and not has_foreign_forward(module):
            yield Layer(name, module, projections.forward)
        case _ if is_hybrid and isinstance(module, PreTrainedModel) and "layers" in dict(module.named_children()):
            yield Layer(name, module, packing.decoder_forward)
