"""The layouts in which quantised weights are saved. Loading maps each of them as it is.

| Weights | Layout |
| --- | --- |
| Those of an FP8 checkpoint | As published |
| int8, with no stack of experts and no padded row | compressed-tensors, which transformers and vLLM know |
| Any others | zoo's own, which has a version: see `checkpoint/quantized/native.py` |
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from zoo.checkpoint.quantized.native import COLUMNS, SHAPE, own_suffix
from zoo.checkpoint.selection import EMBEDDING, HEAD, bare
from zoo.kernels.format import FORMATS
from zoo.kernels.quantized import Matrix, Quantized
from zoo.models.config.quantization import OWN_METHOD, OWN_VERSION, quantization_settings, stored_method
from zoo.models.layers.weights import SCALES, declared_weights, weight_of
from zoo.models.network import Network


def quantized_weights(network: Network) -> dict[str, Quantized]:
    weights = {name: weight_of(owner, attribute) for name, owner, attribute, _ in declared_weights(network)}
    return {name: weight for name, weight in weights.items() if isinstance(weight, Quantized)}


@dataclass(frozen=True)
class Layout:
    settings: Mapping[str, Any]  # the config's `quantization_config`; empty if no weight is quantised
    scales_suffix: str | None = None  # None for zoo's own
    has_tied_head: bool = False  # transformers ties the head's codes to the embedding's, but not its scales.

    @classmethod
    def choose(cls, network: Network, others: Mapping[str, Matrix]) -> Self:
        """`others` are the tensors that are saved with the network's own, by their names."""
        own = quantized_weights(network)
        weights = [*own.values(), *(weight for weight in others.values() if isinstance(weight, Quantized))]
        if not weights:
            return cls({})
        formats, source = {weight.format for weight in weights}, network.config._fields
        if formats == {"fp8"} and stored_method(source) == "fp8":
            return cls(quantization_settings(source).values, SCALES)
        group = FORMATS["int8"].group
        are_simple = all(len(x.shape) == 2 and not x.depth % group and x.columns is None for x in weights)
        if formats == {"int8"} and are_simple and len(own) == len(weights) and network.config.moe is None:
            has_tied_head = network.config.tie_word_embeddings and EMBEDDING in map(bare, own)
            return cls(_compressed_tensors([*own, *[HEAD] * has_tied_head], group), "_scale", has_tied_head)
        return cls({"quant_method": OWN_METHOD, "version": OWN_VERSION, "formats": sorted(formats)})

    def tensors(self, name: str, weight: Matrix) -> Iterator[tuple[str, Tensor]]:
        if isinstance(weight, Tensor):
            yield name, weight
            return
        yield name, weight.values
        yield name + (self.scales_suffix or own_suffix(weight.format)), weight.scales
        if self.has_tied_head and bare(name) == EMBEDDING:
            yield f"{HEAD}{self.scales_suffix}", weight.scales
        if self.scales_suffix is None:
            yield name + SHAPE, torch.tensor(weight.shape, device="cpu")
        if weight.columns is not None:
            yield name + COLUMNS, weight.columns


def _compressed_tensors(names: list[str], group: int) -> dict[str, Any]:
    layers = [name.removesuffix(".weight") for name in names]
    scheme = {
        "num_bits": 8,
        "type": "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": group,
        "dynamic": False,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "naive-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": layers, "weights": scheme, "format": "naive-quantized"}},
        "ignore": [],
    }
