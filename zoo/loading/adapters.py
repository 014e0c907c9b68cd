"""The adapter that `load` was given, as `adapter=` or as its source."""

import re
from collections.abc import Mapping

from zoo.checkpoint.locate import Source, is_checkpoint, local_adapter, locate_adapter
from zoo.checkpoint.peft_config import PeftConfig
from zoo.checkpoint.peft_reader import read_adapter
from zoo.checkpoint.tensors import INDEX, SINGLE, StoredTensor
from zoo.errors import CheckpointError, InputError
from zoo.loading.setup import Setup
from zoo.models.layers.decoder import Network
from zoo.transforms.adapter import Adapter


def find_base(
    source: Source, revision: str | None, adapter: Source | None
) -> tuple[Source, str | None, PeftConfig | None]:
    """The model to load, its revision, and the adapter to put on it."""
    folder = local_adapter(source)
    if folder is None:
        return source, revision, None if adapter is None else PeftConfig.read(locate_adapter(adapter))
    if adapter is not None:
        raise InputError(
            f"{folder} holds an adapter, and a model takes one; name the base, or merge and save the first"
        )
    config = PeftConfig.read(folder)
    if is_checkpoint(folder) and any((folder / name).exists() for name in (SINGLE, INDEX)):
        return folder, revision, config
    if config.base is None or local_adapter(config.base):
        raise CheckpointError(f'the adapter in {folder} names no base model; use zoo.load(base, adapter="{folder}")')
    beside = folder / config.base
    return beside if is_checkpoint(beside) else config.base, revision or config.revision, config


def apply(config: PeftConfig, network: Network, stored: Mapping[str, StoredTensor], setup: Setup) -> Adapter:
    """Frozen, like the rest of a loaded model."""

    def left_out(name: str) -> bool:
        block = re.match(r"layers\.(\d+)\.", name)
        cut = bool(block and setup.num_layers is not None and int(block[1]) >= setup.num_layers)
        return cut or (name.startswith("visual.") and not setup.vision)

    adapter, replacements = read_adapter(config, network, stored, left_out)
    adapter.attach(replacements, streamed=setup.max_memory is not None)
    network.requires_grad_(False)
    return adapter
