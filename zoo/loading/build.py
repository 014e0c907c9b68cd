"""The two things that `load` and `from_config` build alike: the empty network, and what reads its inputs."""

import torch

from zoo.engine.admission import Admission
from zoo.fields import Folder
from zoo.inputs.prompts import PromptReader
from zoo.loading.options import LoadOptions
from zoo.memory.room import Room
from zoo.models.config import Config
from zoo.models.config.unsupported import warn_of_unused
from zoo.models.network import Network, build_on_meta
from zoo.parallel.mesh import Ranks
from zoo.sampling.settings import GenerationConfig


def empty_network(config: Config, activations: torch.dtype, options: LoadOptions) -> Network:
    """The network with its weights on the meta device. It already knows where and in which dtype it will compute."""
    warn_of_unused(config._fields)
    network = build_on_meta(config, options.kernels)
    network.decoder.embed_tokens.activations = torch.empty(0, device=options.device, dtype=activations)
    return network


def read_inputs(
    config: Config, folder: Folder | None, options: LoadOptions, room: Room, ranks: Ranks | None
) -> Admission:
    """Read the tokenizer, the template, the pixel settings and the generation config, if there is a folder."""
    reader = PromptReader(config, folder, options.max_pixels, room)
    return Admission(reader, GenerationConfig.read(folder) if folder else GenerationConfig(), ranks)
