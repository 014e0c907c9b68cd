"""Stand-ins for a GPU: a launcher that records, and the steps that a full-size model takes."""

import contextlib
import math
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

import zoo
from tests.published import config_of
from zoo.cache.pool import CachedSequence, Pool
from zoo.engine import limits
from zoo.engine.model_runner import ModelRunner, Row
from zoo.engine.mtp import MtpDrafter
from zoo.engine.request import DraftState
from zoo.kernels import table
from zoo.kernels.gpu import launch
from zoo.kernels.library import IMPLEMENTATIONS
from zoo.kernels.quantized import allocate
from zoo.loading.draft_head import draft_head_config
from zoo.loading.recipes import format_for
from zoo.lora.targets import add_lora
from zoo.models.config.family import family_of
from zoo.models.layers.state import declared_states
from zoo.models.layers.weights import declared_weights, set_weight, weight_of
from zoo.models.positions import Cursor, Placement
from zoo.sampling.sampler import Sampler
from zoo.sampling.settings import SamplingParams

H100 = launch.Card("H100", 90, 227 * 1024, 132)
# The smallest and largest dense models, and both vision towers (heads of 64 and 72).
DENSE = ["Qwen3-0.6B", "Qwen3-32B", "Qwen3-VL-4B-Instruct", "Qwen3-VL-8B-Instruct"]
# Experts stored separately, transposed and fused.
WITH_EXPERTS = ["Qwen3-30B-A3B", "Qwen3-VL-30B-A3B-Instruct", "Qwen3.5-35B-A3B", "Qwen3.5-397B-A17B"]
MODELS = [*DENSE, "Qwen3.8-Flash-Next", *WITH_EXPERTS]


@dataclass
class Launch:
    kernel: object
    grid: tuple
    arguments: tuple
    constants: dict

    @property
    def name(self):
        return f"{self.kernel.fn.__module__.split('.')[-2]}.{self.kernel.fn.__name__}"

    @property
    def programs(self):
        return math.prod(self.grid)

    @property
    def backward(self):
        return self.kernel.fn.__module__.endswith("_backward")

    def specialisation(self):
        """What Triton compiles anew for: constants, dtypes, alignments, and integers that are 1 or multiples of 16."""
        kernel = (
            self.kernel if isinstance(self.kernel, JITFunction) else JITFunction(self.kernel.fn, **self.kernel.kwargs)
        )

        def kind(parameter, value):
            if isinstance(value, tuple):
                return tuple(kind(parameter, item) for item in value)
            if isinstance(value, torch.Tensor):
                return (
                    value.dtype,
                    parameter.do_not_specialize_on_alignment or value.storage_offset() * value.itemsize % 16 == 0,
                )
            if isinstance(value, int):
                return value >= 2**31, parameter.do_not_specialize or (value == 1, value % 16 == 0)
            return type(value)

        return self.name, *map(kind, kernel.params, self.arguments), *self.constants.items()


class Recorder(launch.Launcher):
    def __init__(self, card):
        self.launches, self._card = [], card

    def serves(self, device):
        return True

    def card(self, device):
        return self._card

    def can_time(self, device):
        return False

    def launch(self, kernel, grid, *arguments, **constants):
        assert len({tensor.device for tensor in launch.tensors_among(arguments)}) == 1
        self.launches.append(Launch(kernel, grid, arguments, constants))


class Timer(Recorder):
    """Also lets kernels be tuned. `cost(launches)` gives the seconds of a candidate that made these launches."""

    def __init__(self, card, cost=len):
        super().__init__(card)
        self.cost, self.timed, self.capturing = cost, [], False

    def can_time(self, device):
        return not self.capturing

    def seconds(self, work, device):
        before = len(self.launches)
        work()
        self.timed.append(self.launches[before:])
        del self.launches[before:]
        return self.cost(self.timed[-1])


class InsideOps(TorchDispatchMode):
    """Runs the launches within zoo's ops, for which meta and fake tensors would only get shapes, and sees the rest."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in IMPLEMENTATIONS:
            with self:
                return IMPLEMENTATIONS[operation](*args)
        result = operation(*args, **kwargs or {})
        self.see(operation, (args, kwargs, result))
        return result

    def see(self, operation, values):
        pass


class PyTorchLaunches(InsideOps):
    def __init__(self):
        super().__init__()
        self.names = []

    def see(self, operation, values):
        if not operation.is_view and "empty" not in str(operation) and "view" not in str(operation):
            self.names.append(str(operation))


@contextlib.contextmanager
def recording(card=H100, launcher=None):
    real, launch.launcher = launch.launcher, launcher or Recorder(card)
    try:
        with InsideOps(), mock.patch.object(table, "is_traced", lambda: False):  # Fusions run as they would unwatched.
            yield launch.launcher.launches
    finally:
        launch.launcher = real


def build(folder, device="meta", dtype=torch.bfloat16, layers=None):
    """The full-size network, or its first `layers` blocks, with no values in it."""
    network = zoo.from_config(config_of(folder, layers), device="meta", dtype=dtype, kernels="triton").network
    return _emptied(network, device)


def _emptied(network, device):
    for module in network.modules() if str(device) != "meta" else ():
        for tensors in (module._parameters, module._buffers):
            tensors.update({name: torch.empty_like(t, device=device) for name, t in tensors.items() if t is not None})
    return network


def one_of_each_block(folder, dtype=torch.bfloat16):
    network = build(folder, dtype=dtype, layers=4)
    del network.decoder.layers[: 2 if network.config.delta else 3]
    return network


def _stepper(network):
    pool = Pool(declared_states(network), network.device, network.dtype, None)
    return ModelRunner(network, pool, network.config.vocab_size - 9, record=False)


def step(network, counts, past=0, sampling=None, verify=False, runner=None):
    """The device's part of an engine step that adds `counts` tokens to sequences of `past`, ready to be called."""
    return preparing(network, counts, past, sampling, verify, runner)()


def preparing(network, counts, past=0, sampling=None, verify=False, runner=None):
    """The host's part, which returns the device's."""
    with mock.patch.object(limits, "PREFILL_CHUNK", dict.fromkeys(["cpu", "gpu"], sum(counts))):
        stepper, rows = runner or _stepper(network), []
    for count in counts:
        stepper.pool.reserve(sequence := CachedSequence(), past + count)
        sequence.length = past
        choices = Sampler(sampling or SamplingParams(), [1], stepper.vocab_size, None).sampler_inputs(
            [0] * (count - 1) * verify
        )
        rows.append(Row(sequence, [0] * count, Placement(np.zeros((3, count), np.int64), [], Cursor()), choices))
    return lambda: torch.no_grad()(stepper.prepare(rows, decodes_only=verify or max(counts) == 1)[1])


def draft(network, rows, depth):
    """The same for a step of the drafting head."""
    config = draft_head_config(network.config)
    with torch.device("meta"):
        head = family_of(config.model_type).draft_head(config, network.kernels).to(network.dtype)
    drafter, layout = MtpDrafter(_emptied(head, network.device), _stepper(network)), mock.Mock()
    layout.positions = lambda start, end: np.zeros((3, end - start))
    hidden = torch.empty(2, *network.embedding_shape, device=network.device, dtype=network.dtype)
    requests = [mock.Mock(tokens=[1, 2, 3], layout=layout, draft_state=DraftState(hidden=hidden)) for _ in range(rows)]
    return torch.no_grad()(drafter.prepare(requests, rows, depth)[1])


def without_cache(network, lengths, parents=None):
    ids = torch.zeros(sum(lengths), dtype=torch.int64, device=network.device)
    return network(ids, zoo.models.Batch.pack(lengths, parents, network.device))


def look(network, rows, columns):
    patches = torch.empty(
        rows * columns, network.config.vision.patch_values, device=network.device, dtype=network.dtype
    )
    return network.tower(patches, [(1, rows, columns)])


def narrow(network, format):
    """The blocks' matrices become codes and scales, with no values in them."""
    for _, owner, name, declaration in list(declared_weights(network.decoder.layers)):
        if format_for(declaration, format):
            set_weight(owner, name, allocate(weight_of(owner, name).shape, format, network.device))
    return network


def with_lora(network):
    add_lora(network, 16, None, 0, ["attention", *["experts"] * bool(network.config.moe)], False, None, None, None)
    return network


def train(network, lengths, parents=None):
    """A forward and a backward pass, with the tower's if its weights are trained."""
    without_cache(network, lengths, parents).sum().backward()
    if network.tower and network.tower.pos_embed.weight.requires_grad:
        look(network, 30, 40).sum().backward()
