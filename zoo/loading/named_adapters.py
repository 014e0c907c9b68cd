"""Adapters that are served by name beside their base."""

from collections.abc import Mapping

from zoo.errors import InputError
from zoo.hub.locate import Source, locate_adapter
from zoo.lora.adapter import sites
from zoo.lora.routing import attach_routed
from zoo.lora.terms import LowRank
from zoo.model import Model
from zoo.models.layers.weights import Role
from zoo.peft_format.config import PeftConfig
from zoo.peft_format.reader import read_adapter

_ALONE = "serve it on its own, with --adapter"


def add_named_adapters(model: Model, sources: Mapping[str, Source]) -> dict[str, int]:
    """Returns the number by which a request chooses each. All else that the model does stays that of the base."""
    if not sources:
        return {}
    if model._adapter or model._runtime.ranks:
        raise InputError("--lora-modules cannot be combined with another adapter or with a mesh; merge that first")
    attach_routed(model.network, [_terms(model, name, source) for name, source in sources.items()])
    model._runtime.drop_driver()
    return {name: number for number, name in enumerate(sources, 1)}


def _terms(model: Model, name: str, source: Source) -> Mapping[str, LowRank]:
    network, config = model.network, PeftConfig.read(locate_adapter(source))

    def left_out(site: str) -> bool:
        return site.startswith("visual.") and network.tower is None

    tied = network.config.tie_word_embeddings
    adapter, replacements = read_adapter(config, config.tensors(), network, tied, left_out)
    if whole := [*replacements, *adapter.token_rows]:
        raise InputError(f"the adapter {name} replaces {whole[0]}, so it cannot share a base; {_ALONE}")
    available = sites(network)
    if any(available[site].role == Role.EXPERTS for site in adapter.terms):
        raise InputError(f"the adapter {name} changes the experts, so it cannot share a batch; {_ALONE}")
    return adapter.terms
