"""The adapter that `load` was given, as `adapter=` or as its source."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from zoo.checkpoint.file_names import CONFIG, INDEX, SINGLE
from zoo.checkpoint.selection import SCORE
from zoo.checkpoint.tensors import StoredTensor
from zoo.errors import CheckpointError, InputError, ZooError
from zoo.fields import refuse_dangling_link
from zoo.hub.locate import Source, adapter_named, is_checkpoint, local_adapter, locate_adapter
from zoo.loading.options import LoadOptions
from zoo.lora.adapter import Adapter, sites
from zoo.lora.targets import weights_to_train_whole
from zoo.memory.room import Room
from zoo.models.layers.weights import Role
from zoo.models.network import Network
from zoo.peft_format.config import PeftConfig
from zoo.peft_format.reader import read_adapter


def find_base(
    source: Source, revision: str | None, adapter: Source | None, *, config_only: bool = False
) -> tuple[Source, str | None, PeftConfig | None]:
    """The model to load, its revision, and the adapter to put on it. `config_only` fetches no adapter's weights."""
    folder, revision = adapter_named(source, revision, config_only=config_only)
    if folder is None:
        return source, revision, None if adapter is None else PeftConfig.read(locate_adapter(adapter))
    if adapter is not None:
        raise InputError(
            f"{source} holds an adapter, and a model takes one; name the base, or merge and save the first"
        )
    config = PeftConfig.read(folder)
    for name in (CONFIG, SINGLE, INDEX):
        refuse_dangling_link(folder / name)
    if is_checkpoint(folder) and any((folder / name).exists() for name in (SINGLE, INDEX)):
        return folder, revision, config
    if config.base is None or local_adapter(config.base):
        raise CheckpointError(f'the adapter in {source} names no base model; use zoo.load(base, adapter="{source}")')
    beside = folder / config.base
    return beside if is_checkpoint(beside) else config.base, revision or config.revision, config


@contextlib.contextmanager
def naming_the_base(source: Source, base: Source) -> Iterator[None]:
    """An error about a base that the user never typed, such as a 4-bit copy, says where its name came from."""
    try:
        yield
    except ZooError as error:
        if base is source or isinstance(error, InputError):
            raise
        raise type(error)(
            f'for the adapter\'s base, {base}: {error}; or use zoo.load(base, adapter="{source}")'
        ) from error


def apply(
    config: PeftConfig, tensors: Sequence[StoredTensor], network: Network, tied: bool, options: LoadOptions, room: Room
) -> Adapter:
    """Attach the adapter, frozen like the rest. `tied` says whether the base's head is its embedding."""

    def left_out(name: str) -> bool:
        block = re.match(r"layers\.(\d+)\.", name)
        cut = bool(block and options.num_layers is not None and int(block[1]) >= options.num_layers)
        return cut or (name.startswith("visual.") and not options.vision)

    adapter, replacements = read_adapter(config, tensors, network, tied, left_out)
    if network.score is not None and "score" not in adapter.terms and SCORE not in replacements and not room.limited:
        replacements |= weights_to_train_whole(network, ["score"])  # It may be new, so a saved adapter needs it.
    available = sites(network)
    if any(available[name].role == Role.EXPERTS for name in adapter.terms):
        room.refuse_if_limited("an adapter on the experts", "merge and save it first")
    adapter.attach(replacements)
    network.requires_grad_(False)
    return adapter
