"""Fill a network built on the meta device. Every parameter is filled once, and every tensor is used or named here."""

import dataclasses
import re
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from zoo.checkpoint.tensors import StoredTensor
from zoo.errors import CheckpointError
from zoo.models.config import Config
from zoo.models.layers.decoder import Network

HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"

# Fine-tunes wrap the decoder in any number of these.
_WRAPPERS = re.compile(r"^(?:(?:model|language_model)\.)+")
# Older transformers saved the rotary frequencies, which follow from the config.
_IGNORED = re.compile(r"(^|\.)(rotary_emb|rotary_pos_emb)\.inv_freq$")


def bare(name: str) -> str:
    return _WRAPPERS.sub("", name)


def by_bare_name(tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if not _IGNORED.search(tensor.name) and (first := found.setdefault(bare(tensor.name), tensor)) is not tensor:
            raise CheckpointError(
                f"{first.name} in {first.shard.path.name} and {tensor.name} in {tensor.shard.path.name} "
                "are the same parameter; remove one"
            )
    return found


def settle_head(config: Config, tensors: dict[str, StoredTensor]) -> Config:
    """A tied checkpoint may ship a head too. A copy is dropped from `tensors`; one that was trained apart is used."""
    if not (config.tie_word_embeddings and HEAD in tensors):
        return config
    if EMBEDDING in tensors and not tensors[HEAD].equals(tensors[EMBEDDING]):
        return dataclasses.replace(config, tie_word_embeddings=False)
    tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
    return config


def assign(
    network: Network, tensors: Mapping[str, StoredTensor], device: torch.device, dtype: torch.dtype | None
) -> None:
    """All names and shapes are checked before any data moves. On a CPU, with no `dtype`, none ever does."""
    if HEAD not in tensors:
        network.lm_head = None
    parameters = dict(network.named_parameters())
    if missing := [name for name in parameters if bare(name) not in tensors]:
        raise CheckpointError(f"the checkpoint lacks {_some(missing)}; is it complete, and is config.json its own?")
    if surplus := tensors.keys() - map(bare, parameters):
        names = sorted(tensors[name].name for name in surplus)
        raise CheckpointError(f"the model has no place for {_some(names)}; is config.json the checkpoint's own?")
    mapped = {}
    for name, parameter in parameters.items():
        stored = tensors[bare(name)]
        if stored.shape != parameter.shape:
            raise CheckpointError(
                f"{stored.name} has shape {list(stored.shape)}, and config.json makes it {list(parameter.shape)}; "
                "is that the checkpoint's own config?"
            )
        mapped[name] = stored.map()
    for name, tensor in mapped.items():
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, nn.Parameter(tensor.to(device, dtype), requires_grad=False))


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
