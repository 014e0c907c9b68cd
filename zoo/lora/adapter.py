"""One adapter on a network: its low-rank terms, and the weights that it replaces whole."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.kernels.quantized import Matrix, Quantized
from zoo.lora.terms import EmbeddingLowRank, ExpertsLowRank, LowRank, Term, TokenRows
from zoo.models.layers.decoder import Network
from zoo.models.layers.experts import STACKS, Experts, stack_shapes
from zoo.models.layers.weights import Embedding, Linear, PatchProjection, WeightOwner

HEAD = "lm_head"


@dataclass(frozen=True)
class Site:
    """A matrix that can take a low-rank term."""

    module: Any  # None for a head that is tied
    shape: tuple[int, ...]  # [out, in], or for experts [E, out, in]

    @property
    def kind(self) -> type[LowRank]:
        return EmbeddingLowRank if isinstance(self.module, Embedding) else LowRank


def sites(network: Network) -> dict[str, Site]:
    """By the layer's name. In any layout, experts count as `experts.gate_up_proj` and `experts.down_proj`."""
    config, found = network.config, dict[str, Site]()
    for path, module in network.named_modules():
        if isinstance(module, Experts):
            found |= {f"{path}.{name}": Site(module, shape) for name, shape in stack_shapes(config, "fused").items()}
        elif isinstance(module, (Linear, PatchProjection, Embedding)) and ".experts." not in path:
            if (matrix := module.matrix()) is None:
                continue
            rows, *rest = matrix.shape
            found[path] = Site(module, (rows, math.prod(rest))[:: -1 if isinstance(module, Embedding) else 1])
    if network.lm_head is None and config.tie_word_embeddings and network.decoder.embed_tokens.weight is not None:
        found[HEAD] = Site(None, (config.vocab_size, config.hidden_size))
    return found


def weights(network: Network) -> dict[str, Matrix]:
    """All that an adapter can replace, by their names in a checkpoint. Experts are left out."""
    found: dict[str, Matrix] = {}
    for path, module in network.named_modules():
        if isinstance(module, WeightOwner) and ".experts" not in path:
            names = [*(name for name, _ in module.named_parameters(recurse=False)), *module._depths]
            found |= {f"{path}.{name}": module.matrix(name) for name in names}
    if HEAD in sites(network):
        found.setdefault(f"{HEAD}.weight", network.decoder.embed_tokens.matrix())
    return found


@dataclass
class Adapter:
    network: Network
    terms: Mapping[str, LowRank]  # by the name of their site
    rslora: bool  # only for the file: a term knows its scale
    token_rows: Mapping[str, TokenRows] = field(default_factory=dict)  # by the name of their site
    keeps_tie: bool = False  # whether the embedding that it replaces serves as the head too
    originals: dict[str, Matrix] = field(default_factory=dict)  # of the weights that it replaces
    enabled: bool = True

    @torch.inference_mode(False)
    def attach(self, replacements: Mapping[str, Tensor], streamed: bool) -> None:
        network = self.network
        if streamed and any(name.rpartition(".")[2] in STACKS and ".experts." in name for name in self.terms):
            raise InputError("max_memory cannot be combined with an adapter on the experts; merge and save it first")
        changed = (*self.terms, *self.token_rows, *replacements)
        if not self.keeps_tie and any(HEAD in name or "embed_tokens" in name for name in changed):
            _untie(network)
        found = sites(network)
        for name, term in {**self.terms, **self.token_rows}.items():
            module = found[name].module
            if isinstance(module, Experts):
                if module.active_adapter is None:
                    module.adapter = ExpertsLowRank()
                module.active_adapter[name.rpartition(".")[2]] = term
            else:
                module.adapter = term
            module.active_adapter.train(module.training)
        copies = {name: value.to(network.device, torch.float32, copy=True) for name, value in replacements.items()}
        self.originals = self._swap({name: nn.Parameter(value) for name, value in copies.items()})

    def replacements(self) -> dict[str, Tensor]:
        return {name: self.network.get_parameter(name) for name in self.originals}

    def parameters(self) -> list[Tensor]:
        return [
            *(factor for term in self.terms.values() for factor in term.parameters()),
            *dict.fromkeys(term.rows for term in self.token_rows.values()),
            *self.replacements().values(),
        ]

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        was = self.enabled
        own = self._swap(self.originals) if was else {}
        self._switch(False)
        try:
            yield
        finally:
            self._swap(own)
            self._switch(was)

    def merged(self, name: str, weight: Tensor) -> Tensor:
        """A tensor of the network's `state_dict`, in fp32 with its term added, or as it is if it has none."""
        site, _, last = name.rpartition(".")
        if last == "weight" and site in self.token_rows:
            return self.token_rows[site].merged(weight)
        if name in self.terms:  # A stack, which may be transposed.
            delta, moe = self.terms[name].delta(), self.network.config.moe
            delta = delta.mT if moe and moe.layout == "transposed" else delta
        elif last == "weight" and site in self.terms:
            delta = self.terms[site].delta().view(weight.shape) if weight.dim() > 2 else self.terms[site].delta()
        elif ".experts." in site and last == "weight":
            block, index, part = site.rsplit(".", 2)
            if (term := self.terms.get(f"{block}.{'down_proj' if part == 'down_proj' else 'gate_up_proj'}")) is None:
                return weight
            B: Tensor = term.lora_B.detach()[int(index)]
            rows = B if part == "down_proj" else B.chunk(2)[part == "up_proj"]
            delta = (rows * term.scale) @ term.lora_A.detach()[int(index)]
        else:
            return weight
        return delta.add_(weight.detach())

    @torch.inference_mode(False)
    def merge(self) -> None:
        """Weights are replaced, never edited, since a head may share its tensor with the embedding."""
        found = sites(self.network)
        for name in (*self.terms, *self.token_rows):
            if any(buffer.itemsize == 1 for buffer in found[name].module.buffers()):
                raise InputError(
                    f"an adapter cannot be merged into quantised weights such as {name}; "
                    "save_adapter, and load it with the 16-bit model"
                )
        for name in [name for name, _ in self.network.named_parameters(remove_duplicate=False)]:
            weight = self.network.get_parameter(name)
            if (merged := self.merged(name, weight)) is not weight:
                self._swap({name: nn.Parameter(merged.to(weight.dtype).contiguous(), weight.requires_grad)})
        for name in (*self.terms, *self.token_rows):
            found[name].module._modules.pop("adapter", None)
        for replacement in self.replacements().values():
            replacement.requires_grad_(False)

    def _swap(self, values: Mapping[str, Matrix]) -> dict[str, Matrix]:
        before = {}
        for name, value in values.items():
            path, _, attribute = name.rpartition(".")
            owner: Any = self.network.get_submodule(path)
            before[name] = owner.matrix(attribute)
            moved = (value.values if isinstance(value, Quantized) else value).device != self.network.device
            owner.hold(attribute, value.to(self.network.device) if moved else value)
        return before

    def _switch(self, enabled: bool) -> None:
        self.enabled = enabled
        for module in self.network.modules():
            if isinstance(module, (Term, ExpertsLowRank)):
                module.enabled = enabled


def _untie(network: Network) -> None:
    """As in peft, what an adapter does to the embedding does not reach the head, nor the reverse."""
    config, table = network.config, network.decoder.embed_tokens.matrix()
    if network.lm_head is None and config.tie_word_embeddings and table is not None:
        kernels: Any = network.decoder.norm.kernels  # Those of the layers, in front of which streaming may stand.
        with torch.device("meta"):
            network.lm_head = Linear(config.hidden_size, config.vocab_size, kernels).train(network.training)
        network.lm_head.hold("weight", table)
        network.config = dataclasses.replace(config, tie_word_embeddings=False)
