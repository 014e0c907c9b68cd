"""Writing an adapter in peft's format. Layers are named in full, so that peft adapts those and no others."""

import collections
import json
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from einops import rearrange
from torch import Tensor

from zoo.checkpoint.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX, SINGLE
from zoo.checkpoint.input_files import input_files_in
from zoo.checkpoint.origin import Origin
from zoo.checkpoint.overlay import superseded
from zoo.checkpoint.selection import HEAD, bare
from zoo.checkpoint.staging import staged
from zoo.errors import InputError, StorageError
from zoo.kernels.quantized import parts
from zoo.lora.adapter import Adapter, sites
from zoo.lora.targets import scale_of
from zoo.lora.terms import EmbeddingLowRank
from zoo.models.config.family import family_of
from zoo.models.layers.vision import PatchProjection
from zoo.models.layers.weights import Role
from zoo.peft_format.tables import PREFIX

_PEFT_VERSION = "0.19.0"  # The experts' factors are written in this version's layout.


def write_adapter(adapter: Adapter, origin: Origin, target: Path) -> None:
    if (target / CONFIG).exists() and not (target / ADAPTER_CONFIG).exists():
        raise StorageError(f"{target} holds a model, which would then always load with the adapter; use another folder")
    if origin.adapter_files and any((target / name).exists() for name in (SINGLE, INDEX)):
        raise StorageError(f"{target} holds a model, whose tokenizer the adapter's would replace; use another folder")
    available = sites(adapter.network)
    if removed := [name for name in adapter.terms if name not in available]:
        raise InputError(f"the model no longer has {removed[0]}, which the adapter changes; put it back")
    tensors = adapter.replacements() | _base_tables(adapter, origin)
    if adapter.keeps_tie:  # peft looks for the table under both names.
        (table,) = (tensor for name, tensor in adapter.replacements().items() if "embed_tokens" in name)
        tensors[HEAD] = table.detach().clone()
    token_indices = {}
    for name, trained in adapter.token_rows.items():
        # Rows that a tied head shares with the embedding are written once. peft gives them to the head when it loads.
        if not any(trained.rows is tensor for tensor in tensors.values()):
            tensors[f"{name}.token_adapter.trainable_tokens_delta"] = trained.rows
            token_indices[name] = trained.token_ids.tolist()
    target_modules = list[str]()
    target_parameters = list[str]()
    ranks = dict[str, int]()
    alphas = dict[str, float]()
    for name, term in adapter.terms.items():
        A = term.lora_A.data
        B = term.lora_B.data
        path = name
        peft_name = name
        if available[name].role == Role.EXPERTS:  # peft wraps the experts once for each stack, the first innermost.
            path, _, stack = name.rpartition(".")
            path += ".base_layer" * (stack == "gate_up_proj" and f"{path}.down_proj" in adapter.terms)
            A, B = rearrange(A, "e r i -> (e r) i"), rearrange(B, "e o r -> o (r e)")
        elif available[name].role == Role.ROUTER:
            peft_name = f"{name}.weight"
        elif isinstance(module := available[name].module, PatchProjection):
            A, B = A.view(term.rank, *module.weight.shape[1:]), B[..., None, None, None]
        name_template = "{}.lora_embedding_{}" if isinstance(term, EmbeddingLowRank) else "{}.lora_{}.weight"
        tensors |= {name_template.format(path, "A"): A, name_template.format(path, "B"): B}
        (target_modules if peft_name == path else target_parameters).append(peft_name)
        alpha = round(term.scale / scale_of(1, term.rank, adapter.rslora), 10)
        ranks[peft_name] = term.rank
        alphas[peft_name] = int(alpha) if alpha.is_integer() else alpha

    rank, alpha = (collections.Counter(by_site.values() or [8]).most_common(1)[0][0] for by_site in (ranks, alphas))
    owners = dict.fromkeys(name.rpartition(".")[0] for name in adapter.originals)
    family = family_of(adapter.network.config.model_type)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "peft_version": _PEFT_VERSION,
        # peft's loader for causal models would build the text class, whose layers have other names.
        "task_type": None if family.vision else "CAUSAL_LM",
        "auto_mapping": {"base_model_class": family.architecture, "parent_library": "transformers"}
        if family.vision
        else None,
        "base_model_name_or_path": origin.name,
        "revision": origin.revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        # peft refuses dropout where it adapts bare parameters.
        "lora_dropout": 0.0
        if target_parameters
        else max((term.dropout for term in adapter.terms.values()), default=0.0),
        "use_rslora": adapter.rslora,
        "rank_pattern": {re.escape(name): other for name, other in ranks.items() if other != rank},
        "alpha_pattern": {re.escape(name): other for name, other in alphas.items() if other != alpha},
        "target_modules": target_modules,
        "target_parameters": target_parameters or None,
        "modules_to_save": [path for path in owners if not any(path.startswith(f"{outer}.") for outer in owners)]
        or None,
        "bias": "none",
    }
    if adapter.network.config.classifier:
        config |= {"task_type": "SEQ_CLS", "auto_mapping": None}
    if adapter.keeps_tie:
        config["ensure_weight_tying"] = True
    if token_indices:
        config["trainable_token_indices"] = token_indices
    with staged(target) as stage:
        for name, contents in origin.adapter_files.items():
            stage.write(name, contents)
        stage.obsolete += superseded(input_files_in(target), stage.folder)
        if (target / ADAPTER_CONFIG).exists():
            _warn_of_other_inputs(target, {*origin.adapter_files, *stage.obsolete}, origin)
        stage.write(ADAPTER_WEIGHTS, {PREFIX + name: x.detach().cpu().contiguous() for name, x in tensors.items()})
        stage.write(ADAPTER_CONFIG, json.dumps(config, indent=2).encode() + b"\n")


def _warn_of_other_inputs(target: Path, replaced: Collection[str], origin: Origin) -> None:
    """Warns of input files that an earlier adapter left in the folder, since they would override the base's."""
    kept = [name for name in input_files_in(target) if name not in replaced]
    if other := [name for name in kept if (target / name).read_bytes() != origin.files.get(name)]:
        warnings.warn(
            f"{target} keeps {', '.join(other)}, which will be read in place of this model's own; "
            "delete those that belong to an earlier adapter",
            stacklevel=1,
        )


def _base_tables(adapter: Adapter, origin: Origin) -> dict[str, Tensor]:
    """The embedding and head that a loaded adapter brought, under the names that they have within peft's wrappers."""
    tables = {}
    for site in sites(adapter.network):
        if table := origin.adapter_tables.get(f"{bare(site)}.weight"):
            if f"{site}.weight" in adapter.originals:
                wrapper = ".original_module"
            elif site in adapter.token_rows:
                wrapper = ".token_adapter.base_layer"
            else:
                wrapper = ".base_layer" if site in adapter.terms else ""
            tables[f"{site}{wrapper}.weight"] = parts(table.map())[0]
    return tables
