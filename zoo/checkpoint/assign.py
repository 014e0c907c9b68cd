"""Fill a network built on the meta device. Every parameter is filled once, and every tensor is used or named here."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import nn

from zoo.checkpoint.experts import pieces
from zoo.checkpoint.tensors import StoredTensor
from zoo.errors import CheckpointError
from zoo.models.config import Config
from zoo.models.layers.decoder import Network

HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"

# Fine-tunes wrap the decoder in any number of these.
_WRAPPERS = re.compile(r"^(?:(?:model|language_model)\.)+")
# Older transformers saved the rotary frequencies, which the config gives. Qwen3.5's `mtp` head only drafts tokens.
_IGNORED = re.compile(r"(^|\.)(rotary_emb|rotary_pos_emb)\.inv_freq$|^mtp\.")


def bare(name: str) -> str:
    return _WRAPPERS.sub("", name)


def by_bare_name(tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if (
            not _IGNORED.search(bare(tensor.name))
            and (first := found.setdefault(bare(tensor.name), tensor)) is not tensor
        ):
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


def settle_tower(config: Config, tensors: dict[str, StoredTensor], vision: bool) -> Config:
    """There is no tower if it is not wanted, or if a text-only fine-tune kept the config and none of its tensors."""
    tower = [name for name in tensors if name.startswith("visual.")]
    if vision and tower and (config.vision or not config.model_type.endswith("_text")):
        return config
    for name in tower:
        del tensors[name]
    return dataclasses.replace(config, vision=None)


def assign(
    network: Network,
    tensors: Mapping[str, StoredTensor],
    device: torch.device,
    convert: Callable[[StoredTensor], torch.dtype],
) -> None:
    """All names and shapes are checked before any data moves. On a CPU, a tensor that keeps its dtype never does."""
    if HEAD not in tensors:
        network.lm_head = None
    parameters = dict(network.named_parameters())
    sources = {name: pieces(bare(name), tuple(parameter.shape), tensors) for name, parameter in parameters.items()}
    wanted = {piece.name: piece.shape for found in sources.values() for piece in found}
    if missing := [name for name in wanted if name not in tensors]:
        raise CheckpointError(f"the checkpoint lacks {_some(missing)}; is it complete, and is config.json its own?")
    if surplus := sorted(tensors[name].name for name in tensors.keys() - wanted.keys()):
        raise CheckpointError(f"the model has no place for {_some(surplus)}; is config.json the checkpoint's own?")
    for name, shape in wanted.items():
        if tensors[name].shape != shape:
            raise CheckpointError(
                f"{tensors[name].name} has shape {list(tensors[name].shape)}, and config.json makes it {list(shape)}; "
                "is that the checkpoint's own config?"
            )
    mapped = {name: tensors[name].map() for name in wanted}

    for name, found in sources.items():
        dtype = convert(tensors[found[0].name])
        if found[0].place is None:
            value = mapped[found[0].name].to(device, dtype)
        else:
            value = torch.empty(parameters[name].shape, device=device, dtype=dtype)
            for piece in found:
                value[piece.place] = mapped[piece.name]
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, nn.Parameter(value, requires_grad=False))


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
