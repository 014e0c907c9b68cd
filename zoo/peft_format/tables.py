"""The token embedding and head that an adapter was trained on, where they are not those of its base.

A fine-tune that adds tokens resizes both tables, and peft then stores them beside the adapter's own tensors. They take
the place of the base's before the network is built, so they stay when the adapter is disabled, as in peft.
"""

import dataclasses
import functools
import re
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.checkpoint.readable import DerivedTensor, Readable, part_of
from zoo.checkpoint.selection import EMBEDDING, HEAD, bare
from zoo.checkpoint.tensors import StoredTensor
from zoo.errors import CheckpointError
from zoo.kernels.quantized import Matrix, parts
from zoo.models.config import Config
from zoo.peft_format.config import PeftConfig

PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|original_module|modules_to_save(\.default)?)(?=\.)")
# The axis of a low-rank factor that has an entry for each token.
_TOKEN_AXES = {"embed_tokens.lora_embedding_A": 1, "lm_head.lora_B": 0}


def unwrapped(name: str) -> str:
    """Returns the bare name that an adapter's tensor would have without the modules in which peft wraps a layer."""
    return bare(_WRAPPERS.sub("", name.removeprefix(PREFIX)))


def is_base_table(name: str, peft: PeftConfig, tied: bool) -> bool:
    """Whether this tensor of an adapter is a copy of the base's embedding or head, and not one that it trained."""
    if unwrapped(name) not in (EMBEDDING, HEAD):
        return False
    follows_embedding = tied and peft.keeps_tie and any("embed_tokens" in module for module in peft.modules_to_save)
    return ".original_module." in name or not (peft.saves(name) or follows_embedding)


def _resized(stored: Readable, size: int) -> Readable:
    """The table with so many rows. A quantised one that has to grow is decoded."""
    added = size - stored.shape[0]

    @functools.cache
    def whole() -> Matrix:
        if added <= 0:
            return stored.read(slice(0, size))
        table = stored.map()
        table = table if isinstance(table, Tensor) else table.dequantize()
        # transformers draws new rows from a very narrow distribution around the mean of the old ones.
        return torch.cat([table, table.mean(0, dtype=torch.float32).to(table.dtype).expand(added, -1)])

    is_decoded = added > 0 and stored.quantization is not None
    return DerivedTensor(
        stored.name, (size, *stored.shape[1:]), torch.float32 if is_decoded else stored.dtype, [stored],
        lambda rows: part_of(whole(), rows), quantization=None if is_decoded else stored.quantization,
    )  # fmt: skip


def settle_tables(
    peft: PeftConfig, adapter: Sequence[StoredTensor], config: Config, tensors: dict[str, Readable]
) -> tuple[Config, dict[str, StoredTensor]]:
    """Put the adapter's tables among the base's `tensors`. Returns the config that fits them, and those tables."""
    vocab_size = _vocabulary_size(peft, adapter, config)
    tied = config.tie_word_embeddings
    tables = {unwrapped(tensor.name): tensor for tensor in adapter if is_base_table(tensor.name, peft, tied)}
    if tied and HEAD in tables and (EMBEDDING not in tables or _same_values(tables[HEAD], tables[EMBEDDING])):
        tables.setdefault(EMBEDDING, tables.pop(HEAD))
    tied = tied and HEAD not in tables
    tables = {
        name: table for name, table in tables.items() if name not in tensors or not _same_values(table, tensors[name])
    }
    tensors |= tables

    for name in (EMBEDDING, HEAD):
        if name not in tensors or name in tables or vocab_size == config.vocab_size:
            continue
        if (stored := tensors[name]).shape[0] != config.vocab_size:  # Matching the tensors will refuse this one.
            continue
        tensors[name] = _resized(stored, vocab_size)
        served_tables = (EMBEDDING, HEAD) if tied else (name,)
        new_ids = range(config.vocab_size, vocab_size)
        if not all(_trains_new_rows(peft, adapter, served, new_ids, tied) for served in served_tables):
            warnings.warn(
                f"the adapter in {peft.folder} has {vocab_size:,} tokens and its base {config.vocab_size:,}, and it "
                f"does not store the new rows of {name}; they are set to the mean of the others",
                stacklevel=1,
            )
    return dataclasses.replace(config, vocab_size=vocab_size, tie_word_embeddings=tied), tables


def _vocabulary_size(peft: PeftConfig, adapter: Sequence[StoredTensor], config: Config) -> int:
    sizes = {}
    for tensor in adapter:
        name = unwrapped(tensor.name)
        if name in (EMBEDDING, HEAD):
            if tensor.shape[1:] != (config.hidden_size,):
                raise CheckpointError(
                    f"the adapter's {tensor.name} is {list(tensor.shape)}, and the model is {config.hidden_size} wide; "
                    "was the adapter made for this model?"
                )
            sizes[tensor.shape[0]] = tensor.name
        for start, axis in _TOKEN_AXES.items():
            if name.startswith(start) and len(tensor.shape) == 2:
                sizes[tensor.shape[axis]] = tensor.name
    if len(sizes) > 1:
        counts = " and ".join(f"{size:,} in {name}" for size, name in sizes.items())
        raise CheckpointError(f"the adapter's tensors disagree on the number of tokens: {counts}")
    trained = (index + 1 for indices in peft.token_indices.values() for index in indices)
    size = next(iter(sizes), max([config.vocab_size, *trained]))
    if config.vision and size <= max(config.vision.placeholders):
        raise CheckpointError(f"the adapter has only {size:,} tokens; was it made for this model?")
    return size


def _trains_new_rows(peft: PeftConfig, adapter: Sequence[StoredTensor], table: str, new: range, tied: bool) -> bool:
    indices = peft.token_indices.get(table) or (peft.token_indices.get(EMBEDDING, ()) if tied else ())
    return set(new) <= set(indices) or any(unwrapped(tensor.name) == table for tensor in adapter)


def _same_values(first: StoredTensor, second: Readable) -> bool:
    if second.quantization or first.shape != second.shape:
        return False
    if isinstance(second, StoredTensor) and first.format == second.format:
        return first.equals(second)
    pieces = zip(first.map().split(1024), parts(second.map())[0].split(1024), strict=True)
    return all(torch.equal(a, b.to(a.dtype)) for a, b in pieces)
