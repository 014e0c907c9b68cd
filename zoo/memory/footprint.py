"""Upper bounds on the memory that a pass takes besides weights and cache, in bytes."""

import math
from collections.abc import Sequence

from torch import nn

from zoo.models.layers.branch import Branch
from zoo.models.layers.linear import Linear
from zoo.models.layers.vision import Grid, patches_per_pass
from zoo.models.network import Network


def _value_bytes(network: Network) -> int:
    return 4 if network.device.type == "cpu" else network.dtype.itemsize  # The CPU kernels work in fp32.


def _scores(network: Network, op: str, heads: int, queries: int, keys: int) -> int:
    """The attention scores, which the tuned kernels never form."""
    return 0 if network.kernels.choices[op] in ("auto", "cpu", "triton") else 12 * heads * queries * keys


def _working_width(module: nn.Module) -> int:
    """What a branch has declared, or else a generous guess from its projections."""
    if isinstance(module, Branch) and module.working_width is not None:
        return module.working_width
    if isinstance(module, Linear):
        return 6 * module.weight.shape[0]
    return sum(map(_working_width, module.children()))


def of_blocks(network: Network, tokens: int, context: int) -> int:
    """The residual stream with its copies, and the widest part of any block."""
    config = network.config
    widest = max((_working_width(part) for block in network.decoder.layers for part in block.children()), default=0)
    heads, queries = config.num_attention_heads, tokens + 2 * config.head_dim
    scores = max(_scores(network, op, heads, queries, context) for op in ("attention", "paged_attention"))
    return of_streams(network, 8 * tokens) + of_rows(network, tokens, widest) + scores


def of_streams(network: Network, tokens: int) -> int:
    """One copy of the residual stream."""
    return of_rows(network, tokens, math.prod(network.embedding_shape))


def of_rows(network: Network, rows: int, width: int) -> int:
    """One tensor of results."""
    return rows * width * _value_bytes(network)


def of_visual_tokens(network: Network, grids: Sequence[Grid]) -> int:
    """The tower's output, and its copy in a batch."""
    if not (vision := network.config.vision):
        return 0
    tokens = sum(map(math.prod, grids)) // vision.spatial_merge_size**2
    return 2 * of_rows(network, tokens * (1 + len(vision.deepstack_visual_indexes)), vision.out_hidden_size)


def of_tower(network: Network, grids: Sequence[Grid]) -> int:
    """The tower's input and its largest pass. The output is counted apart."""
    if not (vision := network.config.vision) or not grids:
        return 0
    patches, largest = sum(map(math.prod, grids)), max(rows * columns for _, rows, columns in grids)
    at_once = max(largest, min(patches, patches_per_pass(network.device)))
    width = 2 * vision.patch_values + 8 * vision.hidden_size + 3 * vision.intermediate_size
    scores = _scores(network, "attention", vision.num_heads, largest, largest)
    return of_rows(network, patches, 2 * vision.patch_values) + of_rows(network, at_once, width) + scores
