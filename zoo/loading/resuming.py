"""Setting a model's trained parameters, in place, to those that it saved earlier. An optimizer keeps holding them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from zoo.checkpoint.file_names import ADAPTER_CONFIG
from zoo.errors import CheckpointError
from zoo.loading.load import load
from zoo.lora.adapter import Adapter
from zoo.model import Model
from zoo.models.layers.experts import Experts
from zoo.models.network import Network
from zoo.peft_format.config import PeftConfig
from zoo.peft_format.reader import read_adapter


@torch.no_grad()
def restore(model: Model, folder: Path) -> None:
    """`folder` was written by `save_adapter` if the model has an adapter, and else by `save`."""
    adapter, network = model._current_adapter(), model._saver.network
    if not folder.is_dir():
        raise CheckpointError(f"there is no folder {folder} to resume from")
    if (folder / ADAPTER_CONFIG).exists() != bool(adapter):
        held = "no adapter, and the model has one" if adapter else "an adapter; call add_lora as for that run"
        raise CheckpointError(f"{folder} holds {held}")
    if adapter:
        config = PeftConfig.read(folder)
        tied = network.config.tie_word_embeddings
        stored, replacements = read_adapter(config, config.tensors(), network, tied, lambda name: False)
        targets, values = _of_adapter(adapter, adapter.replacements()), _of_adapter(stored, replacements)
        for name in adapter.terms.keys() & stored.terms.keys():
            if abs(adapter.terms[name].scale / stored.terms[name].scale - 1) > 1e-6:
                raise CheckpointError(f"{folder} has another rank or alpha for {name} than the model's adapter")
    else:
        saved = load(folder, device="cpu", kernels="reference", vision=network.tower is not None)
        targets, values = dict(_weights(network)), dict(_weights(saved.network))
        targets = {name: weight for name, weight in targets.items() if weight.requires_grad}
        values = {name: value for name, value in values.items() if name in targets}
    for name in sorted(targets.keys() | values.keys()):
        if name not in targets or name not in values or targets[name].shape != values[name].shape:
            raise CheckpointError(f"{folder} and the model differ in {name}; set the model up as for that run")
    for name, target in targets.items():
        target.copy_(values[name])


def _of_adapter(adapter: Adapter, replacements: Mapping[str, Tensor]) -> dict[str, Tensor]:
    factors = {f"{site}.{name}": x for site, term in adapter.terms.items() for name, x in term.named_parameters()}
    return factors | {f"{site}.rows": term.rows for site, term in adapter.token_rows.items()} | dict(replacements)


def _weights(network: Network) -> Iterator[tuple[str, Tensor]]:
    """Each expert's matrices come apart, since a checkpoint need not stack them as the model does."""
    experts = {path: module for path, module in network.named_modules() if isinstance(module, Experts)}
    within_experts = tuple(f"{path}." for path in experts)
    for name, parameter in network.named_parameters():
        if not name.startswith(within_experts):
            yield name, parameter
    for path, module in experts.items():
        for part, matrices in vars(module.weights()).items():
            if any(True for _ in module.parameters()):  # Quantised ones are not trained.
                yield from ((f"{path}.{index}.{part}", matrices[index]) for index in range(len(matrices)))
