"""One adapter on a network: its low-rank terms, and the weights that it replaces whole."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.kernels.quantized import Matrix, Quantized
from zoo.lora.terms import EmbeddingLowRank, ExpertsLowRank, LowRank, Term, TokenRows
from zoo.models.layers.experts import Experts, OnHost, stack_shapes
from zoo.models.layers.linear import Linear
from zoo.models.layers.vision import PatchProjection
from zoo.models.layers.weights import (
    Role,
    WeightOwner,
    active_adapter,
    declarations_of,
    declared_weights,
    set_weight,
    weight_of,
)
from zoo.models.network import Network

HEAD = "lm_head"


@dataclass(frozen=True)
class Site:
    """A matrix that can take a low-rank term."""

    module: Any  # None for a head that is tied
    shape: tuple[int, ...]  # [out, in], or for experts [E, out, in]
    role: Role

    @property
    def kind(self) -> type[LowRank]:
        return EmbeddingLowRank if self.role == Role.EMBEDDING else LowRank


def sites(network: Network) -> dict[str, Site]:
    """Returns the matrices that LoRA can adapt, by the names of their layers.

    In any layout, a block's experts count as two sites, `experts.gate_up_proj` and `experts.down_proj`.
    """
    config = network.config
    found: dict[str, Site] = {}
    for path, module in network.named_modules():
        declaration = declarations_of(module).get("weight")
        if isinstance(module, Experts):
            shapes = stack_shapes(config, "fused")
            found |= {f"{path}.{name}": Site(module, shape, Role.EXPERTS) for name, shape in shapes.items()}
        elif isinstance(module, PatchProjection):
            found[path] = Site(module, (module.weight.shape[0], module.weight.shape[1:].numel()), Role.OTHER)
        elif declaration and declaration.role and declaration.role != Role.EXPERTS and module.weight is not None:
            shape = tuple(weight_of(cast(WeightOwner, module)).shape)
            found[path] = Site(module, shape[::-1] if declaration.role == Role.EMBEDDING else shape, declaration.role)
    if network.lm_head is None and config.tie_word_embeddings and network.decoder.embed_tokens.weight is not None:
        found[HEAD] = Site(None, (config.vocab_size, config.hidden_size), Role.HEAD)
    return found


def replaceable_weights(network: Network) -> dict[str, Matrix]:
    """Returns the weights that an adapter can replace whole, by their names in a checkpoint. Experts are left out."""
    found = {
        name: weight_of(owner, attribute)
        for name, owner, attribute, declaration in declared_weights(network)
        if declaration.role != Role.EXPERTS
    }
    if HEAD in sites(network):
        found.setdefault(f"{HEAD}.weight", weight_of(network.decoder.embed_tokens))
    return found


@dataclass
class Adapter:
    network: Network
    terms: Mapping[str, LowRank]  # by the name of their site
    rslora: bool  # only needed for adapter_config.json, since each term holds its final scale
    token_rows: Mapping[str, TokenRows] = field(default_factory=dict)  # by the name of their site
    keeps_tie: bool = False  # whether the embedding that it replaces serves as the head too
    originals: dict[str, Matrix] = field(default_factory=dict)  # the base's values of the weights that it replaces
    enabled: bool = True

    @torch.inference_mode(False)
    def attach(self, replacements: Mapping[str, Tensor]) -> None:
        """Puts the terms on their layers, and swaps in trainable fp32 copies of `replacements`."""
        network = self.network
        adapted = (site.module for name, site in sites(network).items() if name in self.terms)
        if any(isinstance(module, Experts) and isinstance(module.place, OnHost) for module in adapted):
            raise InputError(
                "an adapter on the experts cannot be combined with experts_device; merge it into the 16-bit model"
            )
        changed = (*self.terms, *self.token_rows, *replacements)
        if not self.keeps_tie and any(HEAD in name or "embed_tokens" in name for name in changed):
            untie(network)
        found = sites(network)
        for name, term in {**self.terms, **self.token_rows}.items():
            module = found[name].module
            if isinstance(module, Experts):
                if active_adapter(module) is None:
                    module.adapter = ExpertsLowRank()
                active_adapter(module)[name.rpartition(".")[2]] = term
            else:
                module.adapter = term
            active_adapter(module).train(module.training)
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
    def disabled(self, after_change: Callable[[], None]) -> Iterator[None]:
        was_enabled = self.enabled
        trained = self._swap(self.originals) if was_enabled else {}
        self._switch(False)
        try:
            after_change()
            yield
        finally:
            self._swap(trained)
            self._switch(was_enabled)
            after_change()

    def merged(self, name: str, weight: Tensor) -> Tensor:
        """Returns a `state_dict` tensor in fp32 with the adapter's term added, or `weight` itself if it has no term."""
        site, _, attribute = name.rpartition(".")
        if attribute == "weight" and site in self.token_rows:
            return self.token_rows[site].merged(weight)
        if name in self.terms:  # A stack of experts, which may be stored transposed.
            delta = self.terms[name].delta()
            moe = self.network.config.moe
            delta = delta.mT if moe and moe.layout == "transposed" else delta
        elif attribute in ("gate_proj", "up_proj") and f"{site}.gate_up_proj" in self.terms:
            delta = self.terms[f"{site}.gate_up_proj"].delta().chunk(2, dim=1)[attribute == "up_proj"]
        elif attribute == "weight" and site in self.terms:
            delta = self.terms[site].delta().view(weight.shape) if weight.dim() > 2 else self.terms[site].delta()
        elif ".experts." in site and attribute == "weight":
            block, index, part = site.rsplit(".", 2)
            if (term := self.terms.get(f"{block}.{'down_proj' if part == 'down_proj' else 'gate_up_proj'}")) is None:
                return weight
            B: Tensor = term.lora_B.detach()[int(index)]
            rows = B if part == "down_proj" else B.chunk(2)[part == "up_proj"]
            delta = (rows * term.scale) @ term.lora_A.detach()[int(index)]
        else:
            return weight
        return delta.add_(weight.detach())

    def require_mergeable(self) -> None:
        found = sites(self.network)
        for name in (*self.terms, *self.token_rows):
            if any(buffer.itemsize == 1 for buffer in found[name].module.buffers()):
                raise InputError(
                    f"an adapter cannot be merged into quantised weights such as {name}; "
                    "save_adapter, and load it with this model or the 16-bit one"
                )

    @torch.inference_mode(False)
    def merge(self) -> None:
        """Merges the terms into the weights. It makes new parameters, since the head may share the embedding's."""
        self.require_mergeable()
        found = sites(self.network)
        for name in [name for name, _ in self.network.named_parameters(remove_duplicate=False)]:
            weight = self.network.get_parameter(name)
            if (merged := self.merged(name, weight)) is not weight:
                self._swap({name: nn.Parameter(merged.to(weight.dtype).contiguous(), weight.requires_grad)})
        for name in (*self.terms, *self.token_rows):
            found[name].module._modules.pop("adapter", None)
        for replacement in self.replacements().values():
            replacement.requires_grad_(False)

    def _swap(self, values: Mapping[str, Matrix]) -> dict[str, Matrix]:
        """Sets the named weights of the network, and returns their previous values."""
        previous = {}
        for name, value in values.items():
            path, _, attribute = name.rpartition(".")
            owner: Any = self.network.get_submodule(path)
            previous[name] = weight_of(owner, attribute)
            on_other_device = (value.values if isinstance(value, Quantized) else value).device != self.network.device
            set_weight(owner, attribute, value.to(self.network.device) if on_other_device else value)
        return previous

    def _switch(self, enabled: bool) -> None:
        self.enabled = enabled
        for module in self.network.modules():
            if isinstance(module, (Term, ExpertsLowRank)):
                module.enabled = enabled


def untie(network: Network) -> None:
    """Gives a tied model a separate head, since in peft an adapter on the embedding or head affects only that one."""
    config = network.config
    embedding = network.decoder.embed_tokens
    if network.lm_head is None and config.tie_word_embeddings and embedding.weight is not None:
        with torch.device("meta"):
            head = Linear(config.hidden_size, config.vocab_size, network.kernels, role=Role.HEAD)
        set_weight(head, "weight", weight_of(embedding))
        head.place = embedding.place
        network.lm_head = head.train(network.training)
        network.config = dataclasses.replace(config, tie_word_embeddings=False)
