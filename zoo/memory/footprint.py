"""Upper bounds on the memory that a pass takes besides weights and cache, in bytes."""

import math
from collections.abc import Sequence

from torch import nn

from zoo.models.layers.linear import Linear
from zoo.models.layers.vision import Grid, patches_per_pass
from zoo.models.network import Network


def _value_bytes(network: Network) -> int:
    return 4 if network.device.type == "cpu" else network.dtype.itemsize  # The CPU kernels work in fp32.


def _scores(network: Network, op: str, heads: int, queries: int, keys: int) -> int:
    """Returns the bytes of the attention scores, or 0 for the tuned kernels, which never materialise them."""
    return 0 if network.kernels.choices[op] in ("auto", "cpu", "triton") else 12 * heads * queries * keys


def _working_width(module: nn.Module) -> int:
    """Returns a module's temporary values per token: what it declares, or a generous guess from its projections."""
    if (declared := getattr(module, "working_width", None)) is not None:
        return declared
    if isinstance(module, Linear):
        return 6 * module.weight.shape[0]
    return sum(map(_working_width, module.children()))


def of_blocks(network: Network, tokens: int, context: int) -> int:
    """Returns the bytes of the residual stream with its copies, and of the widest branch of any block."""
    config = network.config
    widest = max((_working_width(part) for block in network.decoder.layers for part in block.children()), default=0)
    heads = config.num_attention_heads
    queries = tokens + 2 * config.head_dim
    scores = max(_scores(network, op, heads, queries, context) for op in ("attention", "paged_attention"))
    return of_streams(network, 8 * tokens) + of_rows(network, tokens, widest) + scores


def of_streams(network: Network, tokens: int) -> int:
    """Returns the bytes of one copy of the residual stream."""
    return of_rows(network, tokens, math.prod(network.embedding_shape))


def of_rows(network: Network, rows: int, width: int) -> int:
    """Returns the bytes of one [rows, width] tensor of activations."""
    return rows * width * _value_bytes(network)


def of_visual_tokens(network: Network, grids: Sequence[Grid]) -> int:
    """Returns the bytes of the vision tower's output, and of its copy in a batch."""
    if not (vision := network.config.vision):
        return 0
    tokens = sum(map(math.prod, grids)) // vision.spatial_merge_size**2
    return 2 * of_rows(network, tokens * (1 + len(vision.deepstack_visual_indexes)), vision.out_hidden_size)


def of_tower(network: Network, grids: Sequence[Grid]) -> int:
    """Returns the bytes of the vision tower's input and its largest pass. `of_visual_tokens` counts the output."""
    if not (vision := network.config.vision) or not grids:
        return 0
    patches = sum(map(math.prod, grids))
    largest_frame = max(rows * columns for _, rows, columns in grids)
    patches_at_once = max(largest_frame, min(patches, patches_per_pass(network.device)))
    width = 2 * vision.patch_values + 8 * vision.hidden_size + 3 * vision.intermediate_size
    scores = _scores(network, "attention", vision.num_heads, largest_frame, largest_frame)
    return of_rows(network, patches, 2 * vision.patch_values) + of_rows(network, patches_at_once, width) + scores
