"""`zoo info`."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch

from zoo.cache.pool import PAGE_SIZE, Pool
from zoo.cli.table import column_widths, print_row
from zoo.devices import dtype_name
from zoo.gguf_format.files import is_gguf
from zoo.hub.locate import Source, config_of, locate_config, open_gguf
from zoo.kernels.format import FORMATS
from zoo.kernels.quantized import encodable_formats
from zoo.loading.adapters import find_base, naming_the_base
from zoo.loading.from_config import from_config
from zoo.loading.plan import with_fused_experts
from zoo.loading.recipes import choose_formats
from zoo.models.config import Config
from zoo.models.config.quantization import stored_method
from zoo.models.layers.lookup import host_tensors_of
from zoo.models.layers.state import declared_states
from zoo.models.layers.weights import declared_weights
from zoo.models.network import Network
from zoo.peft_format.config import PeftConfig
from zoo.sizes import format_size


def run(name: str, revision: str | None) -> None:
    base, revision, adapter = find_base(name, revision, None, config_only=True)
    with naming_the_base(name, base):
        config = config_of(path := locate_config(base, revision, inputs=False))
    network = from_config(with_fused_experts(config), device="meta").network  # Separate ones take seconds to build.
    rows = [
        *(_adapter(adapter, base) if adapter else ()),
        *_architecture(config, network, _stored_as(config, path)),
        *_weights(network),
        *_cache(network),
    ]
    widths = column_widths(rows)
    for row in rows:
        print_row(row, widths)


def _adapter(adapter: PeftConfig, base: Source) -> Iterator[tuple[str, str]]:
    yield "Adapter", f"LoRA of rank {adapter.rank} and alpha {adapter.alpha:g}"
    if adapter.classifies:
        yield "  task", "sequence classification; the figures below are those of its base"
    if adapter.modules_to_save:
        yield "  trained whole", ", ".join(adapter.modules_to_save)
    yield "Base", str(base)


def _stored_as(config: Config, path: Path) -> str:
    if is_gguf(path):
        return f"GGUF, {format_size(sum(file.stat().st_size for file in open_gguf(path).paths))}"
    method = stored_method(config._fields)
    return (method.upper() if method in ("fp8", "awq", "gptq") else method) or dtype_name(config.dtype or "not stated")


def _architecture(config: Config, network: Network, stored_as: str) -> Iterator[tuple[str, str]]:
    yield "Family", f"{type(network).__name__} ({config.model_type})"
    yield "Stored as", stored_as
    scanning = f", {len(config.delta.layers)} of them with the delta rule" if config.delta else ""
    yield "Blocks", f"{config.num_hidden_layers} of width {config.hidden_size:,}{scanning}"
    if len(network.embedding_shape) > 1:
        yield "Residual streams", str(network.embedding_shape[0])
    yield "Context", f"{config.context_length:,} tokens"
    if config.classifier:
        yield "Classifier", f"{len(config.classifier.labels)} labels: {', '.join(config.classifier.labels):.200}"
    total = sum(parameter.numel() for parameter in network.parameters())
    tower = sum(parameter.numel() for parameter in network.tower.parameters()) if network.tower else 0
    yield "Parameters", _count(total)
    if tower:
        yield "  in the vision tower", _count(tower)
    if on_disk := sum(math.prod(table.shape) for _, table in host_tensors_of(network) if len(table.shape) > 1):
        yield "  besides, in n-gram tables", f"{_count(on_disk)}, whose {format_size(2 * on_disk)} stay on the disk"
    if moe := config.moe:
        unused = (moe.num_experts - moe.num_experts_per_tok) * 3 * moe.moe_intermediate_size * config.hidden_size
        active = _count(total - tower - unused * len(moe.layers))
        yield "  active for a token", f"{active}, with {moe.num_experts_per_tok} of {moe.num_experts} experts"


def _count(parameters: int) -> str:
    return f"{parameters:,} ({parameters / 1e9:.2f} B)"


def _weights(network: Network) -> Iterator[tuple[str, str]]:
    plain = weight_bytes(network, None)
    yield "Weights in float32", format_size(2 * plain)
    yield "  bfloat16 or float16", format_size(plain)
    yield "  an FP8 checkpoint", format_size(weight_bytes(network, "fp8"))
    for format in encodable_formats():
        yield f"  --quantize {format}", format_size(weight_bytes(network, format))


def weight_bytes(network: Network, chosen: str | None) -> int:
    """The size with this format, and with the weights that it leaves alone in 16 bits."""
    formats = choose_formats(network, chosen)
    total = 0
    for name, owner, attribute, _ in declared_weights(network):
        shape, format = getattr(owner, attribute).shape, formats.get(name)
        if chosen == "fp8" and format != chosen:  # The published checkpoints leave the head and the embedding alone.
            format = None
        total += FORMATS[format].nbytes(shape) if format else 2 * shape.numel()
    return total


def _cache(network: Network) -> Iterator[tuple[str, str]]:
    pool = Pool(declared_states(network), torch.device("meta"), torch.bfloat16, None)
    token = pool.pages.row_bytes // PAGE_SIZE
    yield "Cache for a token", f"{token:,} bytes in 16 bits (on a GPU); {2 * token:,} in float32 (on a CPU)"
    if pool.states.row_bytes:
        yield "State for a sequence", f"{format_size(pool.states.row_bytes)}, and twice that while it runs"
