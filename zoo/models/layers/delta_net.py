"""The gated delta rule with its projections and its convolution. It keeps a state of fixed size in place of keys."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from zoo.kernels import Segments, States
from zoo.kernels.table import Kernels
from zoo.models.batch import Batch
from zoo.models.config import Config, DeltaConfig
from zoo.models.layers.branch import Branch, add_residual
from zoo.models.layers.linear import Linear, project
from zoo.models.layers.norms import RMSNorm
from zoo.models.layers.split import Split
from zoo.models.layers.state import SlotState
from zoo.models.layers.weights import Role, WeightOwner


class Convolution(WeightOwner):
    """A causal convolution of each channel by itself, followed by SiLU. Its state is the last `reach` inputs."""

    weight: nn.Parameter

    def __init__(self, channels: int, taps: int, kernels: Kernels, split: Split, dilation: int = 1) -> None:
        super().__init__()
        self.kernels = kernels
        self.dilation, self.reach = dilation, (taps - 1) * dilation
        self.add_weight("weight", (channels, 1, taps), split=split)

    def forward(self, x: Tensor, segments: Segments, states: States | None, snapshots: Tensor | None = None) -> Tensor:
        weight: Tensor = self.weight
        if self.dilation > 1:  # The taps between the real ones are zeros.
            weight = F.pad(weight[..., None], (0, self.dilation - 1)).flatten(2)[..., : self.reach + 1]
        return self.kernels.causal_conv(x, weight, segments, states=states, snapshots=snapshots)


class GatedDeltaNet(Branch, WeightOwner):
    A_log: nn.Parameter
    dt_bias: nn.Parameter
    takes_norm = True

    def __init__(self, config: Config, delta: DeltaConfig, kernels: Kernels, index: int, gate: str = "silu") -> None:
        """`gate` is the activation of the gate on the output: "silu" or "sigmoid"."""
        super().__init__()
        self.delta = delta
        self.kernels = kernels
        self.gate_activation = gate
        self.working_width = 6 * delta.conv_channels
        width, heads, role = config.hidden_size, delta.num_value_heads, Role.DELTA_RULE
        value_width = heads * delta.value_head_dim
        by_head, by_key_head = _splits(delta)

        self.add_input_projections(config, delta, kernels)
        self.conv1d = Convolution(delta.conv_channels, delta.conv_kernel_dim, kernels, by_key_head)
        self.add_weight("A_log", (heads,), split=by_head, precise=True)
        self.add_weight("dt_bias", (heads,), split=by_head, precise=True)
        self.norm = RMSNorm(delta.value_head_dim, config.rms_norm_eps, kernels)
        self.out_proj = Linear(value_width, width, kernels, role=role, split=Split.by_inputs(heads, by_head.noun))

        window_shape = delta.conv_kernel_dim - 1, delta.conv_channels
        self.window = SlotState("window", index, window_shape, split=by_key_head.along(1))
        self.state = SlotState("state", index, (heads, delta.key_head_dim, delta.value_head_dim), split=by_head)

    def add_input_projections(self, config: Config, delta: DeltaConfig, kernels: Kernels) -> None:
        linear = partial(Linear, config.hidden_size, kernels=kernels, role=Role.DELTA_RULE)
        by_head, by_key_head = _splits(delta)
        self.in_proj_qkv = linear(delta.conv_channels, split=by_key_head, sensitivity=9)
        self.in_proj_z = linear(delta.num_value_heads * delta.value_head_dim, split=by_head, sensitivity=2)
        # These two are small, and their errors would change how fast the state fades.
        self.in_proj_b = linear(delta.num_value_heads, split=by_head, precise=True)
        self.in_proj_a = linear(delta.num_value_heads, split=by_head, precise=True)

    def project_input(self, x: Tensor, norm: RMSNorm | None) -> list[Tensor]:
        """q, k and v end to end, the gate z, and the logits b and a of the strength of a write and of the decay."""
        return project(x, [self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a], norm)

    def initialize(self, name: str, parameter: Tensor, std: float) -> None:
        """Give the heads memories from about one token to about a thousand."""
        parameter.uniform_(*(0, 2.77) if name == "A_log" else (-6.9, -2.3))

    def compute(self, x: Tensor, batch: Batch, residual: Tensor | None = None, norm: RMSNorm | None = None) -> Tensor:
        tokens, key_dim, value_dim = x.shape[0], self.delta.key_head_dim, self.delta.value_head_dim
        qkv, z, b, a = self.project_input(x, norm)
        value_width = z.shape[1]  # On a mesh, this rank's share.
        key_width = (qkv.shape[1] - value_width) // 2
        qkv = self.conv1d(qkv, batch.segments, *self.window.for_kernel(batch))
        q, k, v = qkv.split_with_sizes([key_width, key_width, value_width], dim=1)
        q, k, v = q.view(tokens, -1, key_dim), k.view(tokens, -1, key_dim), v.view(tokens, -1, value_dim)
        states, snapshots = self.state.for_kernel(batch)
        mixed = self.kernels.delta_rule(
            q, k, v, a, b, batch.segments, A_log=self.A_log, dt_bias=self.dt_bias, states=states, snapshots=snapshots
        )
        if self.gate_activation == "sigmoid":
            normalised = self.norm(mixed.reshape(-1, value_dim))
            gated = self.kernels.output_gate(normalised.view(v.shape), z.view(v.shape))
        else:
            gated = self.norm(mixed.reshape(-1, value_dim), z.reshape(-1, value_dim))
        return add_residual(residual, self.out_proj, gated.view(tokens, -1))


def _splits(delta: DeltaConfig) -> tuple[Split, Split]:
    """By value heads, and of q, k and v together by key heads."""
    key_width, value_width = delta.num_key_heads * delta.key_head_dim, delta.num_value_heads * delta.value_head_dim
    return (
        Split.by_outputs(delta.num_value_heads, "value heads of the delta rule"),
        Split.by_outputs(
            delta.num_key_heads, "key heads of the delta rule", sections=(key_width, key_width, value_width)
        ),
    )
