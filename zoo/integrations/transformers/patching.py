"""`patch` and `unpatch`. All layers are checked before any is changed, so a refusal leaves the model as it was."""

from typing import TypeVar

import transformers
from torch import nn

from zoo.choices import BACKENDS
from zoo.errors import InputError, UnsupportedError, suggestion
from zoo.integrations.transformers import experts, forwards
from zoo.integrations.transformers.known_layers import find_layers

M = TypeVar("M", bound=nn.Module)

_OLDEST_VERSION = (5, 27)  # The patched layers use the cache through the methods that it has in this release.


def patch(model: M, *, kernels: str = "auto") -> M:
    """Run this model's patch embedding, routers, experts, convolutions, delta rule and RMS norms on zoo's kernels.

    On a CPU, its linear layers run on them too.

    `model` is a Qwen or Llama model of transformers, or a module around one, such as peft's. It is changed in place
    and returned. Its weights, its config, its classes and other models stay as they are. `kernels` names a backend.
    A model or a layer that zoo does not know raises `UnsupportedError`.
    """
    if kernels not in BACKENDS:
        raise InputError(f"no kernels are called {kernels!r}{suggestion(kernels, BACKENDS)}; choose from {BACKENDS}")
    if tuple(int(part) for part in transformers.__version__.split(".")[:2]) < _OLDEST_VERSION:
        oldest = ".".join(map(str, _OLDEST_VERSION))
        raise UnsupportedError(f"patch needs transformers {oldest} or newer, not {transformers.__version__}")
    layers = find_layers(model)
    for name, module, forward in layers:
        if forward is not None:
            forwards.check_replaceable(name, module)
    for name, module, forward in layers:
        site = forwards.Site(name, kernels)
        if forward is None:
            experts.select_zoo(module, site)
        else:
            forwards.replace(module, forward, site)
    return model


def unpatch(model: M) -> M:
    """Give every patched layer of this model transformers' own code again, and return the model."""
    for module in model.modules():
        forwards.restore(module)
        experts.deselect_zoo(module)
    return model
