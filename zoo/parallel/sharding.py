"""How the blocks divide among the ranks of a mesh. Each rank's blocks are those of a narrower model."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.errors import InputError, UnsupportedError
from zoo.models.config import Config

_BY_OUTPUTS = ("q_proj", "gate_proj", "up_proj", "in_proj_z", "in_proj_a", "in_proj_b", "A_log", "dt_bias")
_BY_INPUTS = ("o_proj", "out_proj", "down_proj")


@dataclass(frozen=True)
class Cut:
    """One tensor in `parts` along `axis`. With fewer parts than ranks, neighbouring ranks hold the same one."""

    parts: int
    axis: int = 0
    sections: tuple[int, ...] = (1,)  # the proportions of what lies end to end along the axis; each is divided

    def part_of(self, rank: int, ranks: int) -> int:
        return rank * self.parts // ranks

    def take(self, whole: Tensor, part: int) -> Tensor:
        """A view if the part is contiguous, and else a copy."""
        pieces = [section.chunk(self.parts, self.axis)[part] for section in self._split(whole)]
        return (torch.cat(pieces, self.axis) if pieces[1:] else pieces[0]).contiguous()

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([piece for own in zip(*map(self._split, parts), strict=True) for piece in own], self.axis)

    def _split(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.split([tensor.shape[self.axis] * own // sum(self.sections) for own in self.sections], self.axis)


def cut_of(name: str, config: Config, ranks: int) -> Cut:
    """For a parameter of a block, by its name. `config` is the whole model's."""
    leaf = name.removesuffix(".weight").rpartition(".")[2]
    if config.moe and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        by_outputs = leaf == "gate_up_proj"
        return Cut(ranks, 2 if by_outputs == (config.moe.layout == "transposed") else 1, (1,) * (1 + by_outputs))
    if config.delta and leaf in ("in_proj_qkv", "conv1d"):
        keys = config.delta.num_key_heads * config.delta.key_head_dim
        return Cut(ranks, 0, (keys, keys, config.delta.conv_channels - 2 * keys))
    if leaf in ("k_proj", "v_proj"):
        return Cut(min(ranks, config.num_key_value_heads))
    return Cut(ranks) if leaf in _BY_OUTPUTS else Cut(ranks, 1) if leaf in _BY_INPUTS else Cut(1)


def narrowed(config: Config, ranks: int) -> Config:
    """The sizes that one rank has. Raises if they do not divide."""
    if config.attention_bias or config.mlp_bias:
        raise UnsupportedError("mesh does not divide blocks whose projections have biases; load the model without it")
    if obstacle := _obstacle(config, ranks):
        working = [str(size) for size in range(1, config.num_attention_heads + 1) if not _obstacle(config, size)]
        raise InputError(f"{obstacle} do not divide among {ranks} ranks; a mesh of {', '.join(working)} would work")
    moe, delta = config.moe, config.delta
    return dataclasses.replace(
        config,
        num_attention_heads=config.num_attention_heads // ranks,
        num_key_value_heads=math.ceil(config.num_key_value_heads / ranks),
        intermediate_size=config.intermediate_size // ranks,
        moe=moe and dataclasses.replace(
            moe,
            moe_intermediate_size=moe.moe_intermediate_size // ranks,
            shared_expert_intermediate_size=moe.shared_expert_intermediate_size // ranks,
        ),
        delta=delta and dataclasses.replace(
            delta, num_key_heads=delta.num_key_heads // ranks, num_value_heads=delta.num_value_heads // ranks
        ),
    )  # fmt: skip


def _obstacle(config: Config, ranks: int) -> str | None:
    # What is counted, how many there are, the channels of each, and the parts that they must make.
    sizes = [
        ("attention heads", config.num_attention_heads, config.head_dim, ranks),
        ("key and value heads", config.num_key_value_heads, config.head_dim, min(ranks, config.num_key_value_heads)),
        ("feed-forward channels", config.intermediate_size, 1, ranks),
    ]
    if moe := config.moe:
        sizes.append(("channels of an expert", moe.moe_intermediate_size, 1, ranks))
        sizes.append(("channels of the shared expert", moe.shared_expert_intermediate_size, 1, ranks))
    if delta := config.delta:
        sizes.append(("key heads of the delta rule", delta.num_key_heads, delta.key_head_dim, ranks))
        sizes.append(("value heads of the delta rule", delta.num_value_heads, delta.value_head_dim, ranks))
    for noun, count, width, parts in sizes:
        if count % parts or ranks % parts:
            return f"the {count} {noun}"
        if config.fp8 and parts > 1 and count // parts * width % 128:
            return f"the {count} {noun}, in FP8's blocks of 128,"
    return None
