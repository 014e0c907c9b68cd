"""The arguments of `add_lora`, checked and turned into an adapter."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.errors import InputError, suggestion
from zoo.lora.adapter import Adapter, Site, replaceable_weights, sites
from zoo.models.layers.experts import Experts
from zoo.models.layers.weights import Role
from zoo.models.network import Network

_DEFAULT_GROUPS = (Role.ATTENTION, Role.DELTA_RULE, Role.FEED_FORWARD)
_GROUPS = (*_DEFAULT_GROUPS, Role.EXPERTS, Role.VISION)


def scale_of(alpha: float, rank: int, rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if rslora else rank)


def by_pattern(patterns: Mapping[str, Any], name: str, default: Any) -> Any:
    """The value of the first regular expression that matches the end of a name, from a dot on."""
    try:
        return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name)), default)
    except re.error as error:
        raise InputError(f"a rank or alpha pattern is not a regular expression: {error}") from error


def _names(option: str, given: Any) -> list[str]:
    names = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(f"{option} must be a list of names, not {given!r}")
    return names


def _sites_named(target: str, available: Mapping[str, Site]) -> list[str]:
    """Returns the sites that a target selects. A target is a group, such as attention, or the end of a name."""
    if target in _GROUPS:
        names = [name for name, site in available.items() if site.role == target]
    else:
        names = [name for name in available if f".{name}".endswith(f".{target}")]
        if "experts." not in target and target != "gate_up_proj":  # A plain "down_proj" does not mean the experts'.
            names = [name for name in names if available[name].role != Role.EXPERTS]
    if not names:
        endings = {name.rpartition(".")[2] for name in available}
        groups = [str(group) for group in _GROUPS if any(site.role == group for site in available.values())]
        raise InputError(
            f"this model has no {target!r} to adapt{suggestion(target, [*endings, *groups])}; "
            f"name one of {', '.join(groups)}, or the end of a layer's name, such as q_proj"
        )
    return names


def weights_to_train_whole(network: Network, modules_to_save: Sequence[str]) -> dict[str, Tensor]:
    available = replaceable_weights(network)
    chosen: dict[str, Tensor] = {}
    for wanted in modules_to_save:
        matching = {name: weight for name, weight in available.items() if f".{wanted}." in f".{name}"}
        if not matching:
            raise InputError(f"modules_to_save names {wanted!r}, and no module but experts has a name that ends so")
        for path, module in network.named_modules():
            if isinstance(module, Experts) and f".{wanted}." in f".{path}.":
                raise InputError(f'modules_to_save cannot hold experts such as {path}; use targets=["experts"]')
        chosen |= {name: x.detach() if isinstance(x, Tensor) else x.dequantize() for name, x in matching.items()}
    return chosen


def _positive(option: str, value: Any, kind: type) -> Any:
    if isinstance(value, bool) or not isinstance(value, kind) or not 0 < value < math.inf:  # type: ignore[operator]
        raise InputError(
            f"{option} must be a positive {'integer' if kind is numbers.Integral else 'number'}, not {value!r}"
        )
    return int(value) if kind is numbers.Integral else float(value)  # type: ignore[call-overload,arg-type]


@torch.inference_mode(False)
def add_lora(
    network: Network, rank: Any, alpha: Any, dropout: Any, targets: Any, rslora: Any,
    rank_pattern: Any, alpha_pattern: Any, modules_to_save: Any,
) -> Adapter:  # fmt: skip
    """Attaches a new adapter and freezes all other parameters. The arguments are checked before anything changes."""
    rank = _positive("rank", rank, numbers.Integral)
    alpha = 2 * rank if alpha is None else _positive("alpha", alpha, numbers.Real)
    if not isinstance(dropout, numbers.Real) or not 0 <= float(dropout) < 1:
        raise InputError(f"dropout must be at least 0 and below 1, not {dropout!r}")
    if rslora not in (True, False):
        raise InputError(f"use_rslora must be True or False, not {rslora!r}")
    available = sites(network)
    heads = ["score"] if network.score is not None else []  # peft trains a classifier's head whole too.
    replacements = weights_to_train_whole(network, [*_names("modules_to_save", modules_to_save or ()), *heads])
    if targets is None:
        chosen = {name for name, site in available.items() if site.role in _DEFAULT_GROUPS}
    else:
        chosen = {name for target in _names("targets", targets) for name in _sites_named(target, available)}
    if not (names := [name for name in available if name in chosen and f"{name}.weight" not in replacements]):
        raise InputError("targets leaves no layer to adapt, besides those of modules_to_save")
    for path, module in network.named_modules():
        if not getattr(module, "gets_gradients", True) and any(name.startswith(f"{path}.") for name in names):
            raise InputError(f"{path} gets no gradient, so an adapter on it would not train; leave it out of targets")
    for option, patterns in (("rank_pattern", rank_pattern), ("alpha_pattern", alpha_pattern)):
        if not isinstance(patterns or {}, Mapping):
            raise InputError(f"{option} must map the ends of names to numbers, not {patterns!r}")
        for key in patterns or ():
            if not any(by_pattern({key: True}, name, False) for name in names):
                raise InputError(f"{key!r} in {option} matches none of the targets")

    terms = {}
    for name in names:
        site_rank = _positive("a rank in rank_pattern", by_pattern(rank_pattern or {}, name, rank), numbers.Integral)
        site_alpha = _positive("an alpha in alpha_pattern", by_pattern(alpha_pattern or {}, name, alpha), numbers.Real)
        scale = scale_of(site_alpha, site_rank, rslora)
        terms[name] = available[name].kind.fresh(
            available[name].shape, site_rank, scale, float(dropout), network.device
        )
    network.requires_grad_(False)
    adapter = Adapter(network, terms, bool(rslora))
    adapter.attach(replacements)
    return adapter
