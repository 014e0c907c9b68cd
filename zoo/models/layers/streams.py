"""Several residual streams [T, C, H], which each branch reads and writes through gates."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor, nn

from zoo.kernels.table import Kernels
from zoo.models.config import Config
from zoo.models.layers.decoder import Decoder
from zoo.models.layers.linear import Linear, project
from zoo.models.layers.split import WHOLE
from zoo.models.layers.weights import Role, WeightOwner


class StreamNorm(WeightOwner):
    """RMS normalisation of each stream by itself, times 1 + its own part of the weight, times `scale`."""

    weight: nn.Parameter

    def __init__(self, config: Config, kernels: Kernels, count: int, scale: float = 1) -> None:
        super().__init__()
        self.eps = config.rms_norm_eps
        self.kernels = kernels
        self._scale = scale
        self.add_weight("weight", (count * config.hidden_size,), split=WHOLE)

    def initialize(self, name: str, parameter: Tensor, std: float) -> None:
        parameter.zero_()

    def forward(self, streams: Tensor) -> Tensor:
        return self.kernels.stream_norm(streams, self.weight, self.eps, scale=self._scale)


class StreamGates(nn.Module):
    """Gives a branch its input [T, H] from the streams and, if it `writes`, the gates [T, C] of its output.

    With n the normalised streams, the input is the mean over streams of n * sigmoid(up(silu(down(n) / C))), and the
    gates are inject(n) / C. All three divisions by C are done once, by the norm.
    """

    def __init__(self, config: Config, kernels: Kernels, count: int, rank: int, *, writes: bool = True) -> None:
        super().__init__()
        width, linear = count * config.hidden_size, partial(Linear, kernels=kernels, role=Role.OTHER, split=WHOLE)
        self.kernels = kernels
        self.working_width = 3 * width
        self.hc_norm = StreamNorm(config, kernels, count, scale=1 / count)
        self.input_mix_weight_down = linear(width, rank, sensitivity=2)
        self.input_mix_weight_up = linear(rank, width, sensitivity=2)
        self.block_inject_weight = linear(width, count, precise=True) if writes else None

    def forward(self, streams: Tensor) -> tuple[Tensor, ...]:
        normalised = self.hc_norm(streams)
        layers = [self.input_mix_weight_down, *filter(None, [self.block_inject_weight])]
        narrow, *write_gates = project(normalised.flatten(1), layers)
        narrow = self.kernels.output_gate(narrow[:, None], narrow[:, None])[:, 0]  # x * sigmoid(x) is SiLU.
        read_gates = self.input_mix_weight_up(narrow).view(streams.shape)
        return self.kernels.read_streams(normalised, read_gates), *write_gates


class StreamDecoder(Decoder):
    """Each stream begins as a copy of the embedding. A last read takes the place of the final norm."""

    def __init__(self, config: Config, layers: Iterable[nn.Module], count: int, last_read: StreamGates) -> None:
        super().__init__(config, layers, None)
        self.hyper_connection_mixer = last_read
        self.stream_shape = count, config.hidden_size

    def to_streams(self, embeddings: Tensor) -> Tensor:
        return embeddings[:, None].expand(-1, *self.stream_shape).contiguous()

    def from_streams(self, hidden: Tensor) -> Tensor:
        return self.hyper_connection_mixer(hidden)[0]
