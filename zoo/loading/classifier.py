"""The head of a sequence classifier: the checkpoint's, an adapter's, or a new one."""

import warnings
from collections.abc import Mapping, Sequence

import torch

from zoo.checkpoint.readable import DerivedTensor, Readable, part_of
from zoo.checkpoint.selection import HEAD, SCORE
from zoo.checkpoint.tensors import StoredTensor
from zoo.errors import CheckpointError, InputError
from zoo.loading.options import LoadOptions
from zoo.models.config import Config
from zoo.peft_format.config import PeftConfig
from zoo.peft_format.tables import unwrapped


def is_only_a_decoder(config: Config, tensors: Mapping[str, Readable], key_prefix: str | None) -> bool:
    """Whether a classifier's checkpoint lacks the usual head, or has another that `key_prefix` leaves out."""
    if config.classifier is None:
        return False
    head = {name: tensor.shape for name, tensor in tensors.items() if name.startswith("score.")}
    usual = {SCORE: (len(config.classifier.labels), config.hidden_size)}
    return SCORE not in head or (key_prefix is not None and head != usual)


def settle_classifier(
    config: Config, tensors: dict[str, Readable], options: LoadOptions,
    peft: PeftConfig | None, adapter_tensors: Sequence[StoredTensor],
) -> Config:  # fmt: skip
    """Returns the config with the labels that are asked for, and puts a head that fits them among `tensors`."""
    count = options.num_labels
    adapter_head = next((tensor for tensor in adapter_tensors if unwrapped(tensor.name) == SCORE), None)
    if adapter_head is not None and adapter_head.shape:
        if count not in (None, adapter_head.shape[0]):
            raise InputError(f"num_labels is {count}, and the adapter has {adapter_head.shape[0]}; leave it out")
        count = adapter_head.shape[0]
    elif peft and peft.classifies and config.classifier is None:
        raise CheckpointError(
            f"the SEQ_CLS adapter in {peft.folder} lacks {SCORE}, the head that it was trained with, "
            "and its base has none; load it onto the classifier that it was made for"
        )

    if count is not None:
        stored = tensors.get(SCORE)
        is_lost = stored is None and config.classifier is not None and len(config.classifier.labels) == count
        config = config.with_labels(count)
        if stored is None or stored.shape[:1] != (count,):
            if (stored is not None or is_lost) and adapter_head is None:
                warnings.warn(f"the checkpoint has no head of {count} labels, so it gets a random one", stacklevel=1)
            tensors[SCORE] = _random_head(config, count, alike_on_all_ranks=options.mesh is not None)
    if config.classifier:
        tensors.pop(HEAD, None)
    return config


def _random_head(config: Config, count: int, alike_on_all_ranks: bool) -> Readable:
    generator = torch.Generator().manual_seed(0) if alike_on_all_ranks else None
    shape = count, config.hidden_size
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") * config.initializer_range
    return DerivedTensor("the new head", shape, values.dtype, [], lambda rows: part_of(values, rows))
