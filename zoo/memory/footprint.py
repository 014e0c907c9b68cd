"""Upper bounds on the memory that a pass takes besides weights and cache, in bytes."""

import math
from collections.abc import Sequence

from zoo.models.layers.decoder import Network
from zoo.models.layers.vision import Grid, patches_per_pass


def _value_bytes(network: Network) -> int:
    return 4 if network.device.type == "cpu" else network.dtype.itemsize  # The CPU kernels work in fp32.


def _scores(network: Network, op: str, heads: int, queries: int, keys: int) -> int:
    """Only the tuned kernels never form the attention scores."""
    return 0 if network.kernels.choices[op] in ("auto", "cpu", "triton") else 12 * heads * queries * keys


def of_blocks(network: Network, tokens: int, context: int) -> int:
    """The residual stream and its copies, and the widest step within a block."""
    config = network.config
    heads, hidden = config.num_attention_heads, config.hidden_size
    widths = [(6 * heads + 4 * config.num_key_value_heads) * config.head_dim, 4 * config.intermediate_size]
    if moe := config.moe:
        routed = moe.num_experts_per_tok * 3 * (hidden + moe.moe_intermediate_size)
        widths.append(routed + 4 * moe.shared_expert_intermediate_size + 3 * moe.num_experts)
    if config.delta:
        widths.append(6 * config.delta.conv_channels)
    scores = max(
        _scores(network, op, heads, tokens + 2 * config.head_dim, context) for op in ("attention", "paged_attention")
    )
    return tokens * (8 * hidden + max(widths)) * _value_bytes(network) + scores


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
    """Its input and its largest pass. The output is counted apart."""
    if not (vision := network.config.vision) or not grids:
        return 0
    patches, largest = sum(map(math.prod, grids)), max(rows * columns for _, rows, columns in grids)
    at_once = max(largest, min(patches, patches_per_pass(network.device)))
    width = 2 * vision.patch_values + 8 * vision.hidden_size + 3 * vision.intermediate_size
    scores = _scores(network, "attention", vision.num_heads, largest, largest)
    return of_rows(network, patches, 2 * vision.patch_values) + of_rows(network, at_once, width) + scores
