"""The vision tower: patches in, one token for every 2 x 2 of them out. A picture or group attends only to itself."""

import functools
import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from zoo.devices import kind_of
from zoo.kernels import Segments
from zoo.kernels.table import Kernels
from zoo.models.config import RopeConfig, VisionConfig
from zoo.models.layers import autocast, checkpointing
from zoo.models.layers.branch import add_residual
from zoo.models.layers.linear import Linear, project_gelu
from zoo.models.layers.norms import LayerNorm
from zoo.models.layers.rope import frequencies
from zoo.models.layers.weights import Role, WeightOwner, adapted

Grid = tuple[int, int, int]  # groups of frames, rows and columns of patches
Size = tuple[int, int]  # of one group

_PASS_PATCHES = {"cpu": 2048, "gpu": 65_536}  # Groups are independent, so a long video needs no more memory than this.


def patches_per_pass(device: torch.device) -> int:
    return _PASS_PATCHES[kind_of(device)]


def _linear(inputs: int, outputs: int, kernels: Kernels) -> Linear:
    return Linear(inputs, outputs, kernels, role=Role.VISION, bias=True)


class PatchProjection(WeightOwner):
    weight: nn.Parameter
    bias: nn.Parameter

    def __init__(self, config: VisionConfig, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        patch_shape = config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size
        self.add_weight("weight", (config.hidden_size, *patch_shape))
        self.add_weight("bias", (config.hidden_size,))

    def forward(self, patches: Tensor) -> Tensor:
        return adapted(self, patches, self.kernels.patch_embed(patches, self.weight, self.bias))


class VisionAttention(nn.Module):
    def __init__(self, config: VisionConfig, kernels: Kernels) -> None:
        super().__init__()
        self.heads, self.kernels = config.num_heads, kernels
        self.qkv = _linear(config.hidden_size, 3 * config.hidden_size, kernels)
        self.proj = _linear(config.hidden_size, config.hidden_size, kernels)

    def forward(
        self, x: Tensor, segments: Segments, cos: Tensor, sin: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        q, k, v = self.qkv(x).unflatten(1, (3, self.heads, -1)).unbind(1)
        q, k = self.kernels.rotary(q, k, cos, sin)
        return add_residual(residual, self.proj, self.kernels.attention(q, k, v, segments, causal=False).flatten(1))


class VisionMLP(nn.Module):
    def __init__(self, config: VisionConfig, kernels: Kernels) -> None:
        super().__init__()
        self.linear_fc1 = _linear(config.hidden_size, config.intermediate_size, kernels)
        self.linear_fc2 = _linear(config.intermediate_size, config.hidden_size, kernels)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return add_residual(residual, self.linear_fc2, project_gelu(x, self.linear_fc1))


class VisionBlock(nn.Module):
    def __init__(self, config: VisionConfig, kernels: Kernels) -> None:
        super().__init__()
        self.norm1, self.attn = LayerNorm(config.hidden_size, kernels), VisionAttention(config, kernels)
        self.norm2, self.mlp = LayerNorm(config.hidden_size, kernels), VisionMLP(config, kernels)

    def forward(self, hidden: Tensor, segments: Segments, cos: Tensor, sin: Tensor) -> Tensor:
        hidden = add_residual(hidden, self.attn, self.norm1(hidden), segments, cos, sin)
        return add_residual(hidden, self.mlp, self.norm2(hidden))


class Merger(nn.Module):
    """Joins each square of patches into one token. The final merger normalises before joining, deepstack's after."""

    def __init__(self, config: VisionConfig, kernels: Kernels, norm_joined: bool) -> None:
        super().__init__()
        self.joined = config.hidden_size * config.spatial_merge_size**2
        self.norm_width = self.joined if norm_joined else config.hidden_size
        self.norm = LayerNorm(self.norm_width, kernels)
        self.linear_fc1 = _linear(self.joined, self.joined, kernels)
        self.linear_fc2 = _linear(self.joined, config.out_hidden_size, kernels)

    def forward(self, hidden: Tensor) -> Tensor:
        joined = self.norm(hidden.reshape(-1, self.norm_width)).view(-1, self.joined)
        return self.linear_fc2(F.gelu(self.linear_fc1(joined)))


class VisionTower(nn.Module):
    checkpointing = False

    def __init__(self, config: VisionConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.patch_embed = nn.ModuleDict({"proj": PatchProjection(config, kernels)})
        self.pos_embed = WeightOwner()
        self.pos_embed.add_weight("weight", (config.num_position_embeddings, config.hidden_size))
        self.blocks = nn.ModuleList(VisionBlock(config, kernels) for _ in range(config.depth))
        self.merger = Merger(config, kernels, norm_joined=False)
        self.deepstack_merger_list = nn.ModuleList(
            Merger(config, kernels, norm_joined=True) for _ in config.deepstack_visual_indexes
        )

    def forward(self, patches: Tensor, grids: Sequence[Grid]) -> Tensor:
        """Patches [N, values] to features [N / 4, levels, H]: the merger's output, then each deepstack level."""
        passes: list[list[Size]] = [[]]
        for size in ((rows, columns) for frames, rows, columns in grids for _ in range(frames)):
            if passes[-1] and sum(map(math.prod, [*passes[-1], size])) > patches_per_pass(patches.device):
                passes.append([])
            passes[-1].append(size)
        parts = patches.split([sum(map(math.prod, sizes)) for sizes in passes])
        return torch.cat([self._encode(part, sizes) for part, sizes in zip(parts, passes, strict=True)])

    def _encode(self, patches: Tensor, sizes: Sequence[Size]) -> Tensor:
        learned, angles_of = functools.cache(self._learned_positions), functools.cache(self._rotary_angles)
        hidden = self.patch_embed["proj"](autocast.narrowed(patches))
        hidden = hidden + torch.cat([learned(size) for size in sizes]).to(hidden.dtype)
        angles = torch.cat([angles_of(size) for size in sizes]).to(hidden.device)
        cos, sin = angles.cos(), angles.sin()
        segments = Segments.of([math.prod(size) for size in sizes], device=hidden.device)

        mergers = dict(zip(self.config.deepstack_visual_indexes, self.deepstack_merger_list, strict=True))
        levels = []
        for index, block in enumerate(self.blocks):
            hidden = checkpointing.call(block, hidden, segments, cos, sin, recompute=self.checkpointing)
            if index in mergers:
                levels.append(mergers[index](hidden))
        return torch.stack([self.merger(hidden), *levels], dim=1)

    def _learned_positions(self, size: Size) -> Tensor:
        """The learned square of position embeddings, stretched over this grid."""
        side = math.isqrt(self.config.num_position_embeddings)
        square = rearrange(cast(Tensor, self.pos_embed.weight).float(), "(h w) c -> 1 c h w", h=side)
        return self._in_patch_order(F.interpolate(square, size, mode="bilinear", align_corners=True)[0])

    def _rotary_angles(self, size: Size) -> Tensor:
        """Rotary angles: half of a head's frequencies follow a patch's row, and half its column."""
        inverse_frequencies = frequencies(
            RopeConfig(self.config.rope_theta, self.config.hidden_size // self.config.num_heads // 2)
        )
        coordinates = torch.meshgrid([torch.arange(length, device="cpu") for length in size], indexing="ij")
        return (self._in_patch_order(torch.stack(coordinates))[:, :, None] * inverse_frequencies).flatten(1)

    def _in_patch_order(self, planes: Tensor) -> Tensor:
        """Patches come square by square, so that the merger joins neighbouring rows of the tensor."""
        side = self.config.spatial_merge_size
        return rearrange(planes, "c (h y) (w x) -> (h w y x) c", y=side, x=side)
