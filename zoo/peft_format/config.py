"""An adapter's folder, and its adapter_config.json as peft writes it."""

import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from zoo.checkpoint.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from zoo.checkpoint.other_formats import refuse_other_formats
from zoo.checkpoint.selection import EMBEDDING, HEAD
from zoo.checkpoint.tensors import StoredTensor, read_tensors
from zoo.errors import CheckpointError, UnsupportedError
from zoo.fields import Fields
from zoo.lora.targets import by_pattern, scale_of
from zoo.peft_format.targets import Targets

# The keys that zoo reads or can safely ignore. An adapter that turns on any other option is refused.
_KNOWN = {
    "peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
    "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
    "init_lora_weights", "eva_config", "ensure_weight_tying", "megatron_core", "qalora_group_size", "runtime_config",
    "trainable_token_indices", "modules_to_tie", "target_modules_to_tie",
    # These act only with an init_lora_weights that is refused.
    "loftq_config", "corda_config", "astra_config", "lora_ga_config",
    # ms-swift adds these settings of its training.
    "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr",
}  # fmt: skip
_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")  # Others change the base's weights.
_TASKS_WITH_A_HEAD = ("TOKEN_CLS", "QUESTION_ANS")


@dataclass(frozen=True)
class PeftConfig:
    folder: Path
    base: str | None
    revision: str | None
    rank: int
    alpha: float
    dropout: float
    rslora: bool
    rank_pattern: Mapping[str, Any]
    alpha_pattern: Mapping[str, Any]
    modules_to_save: tuple[str, ...]
    targets: Targets
    token_indices: Mapping[str, tuple[int, ...]]  # The rows that were trained, by the bare name of their table.
    keeps_tie: bool
    version: str
    has_parameters: bool  # whether target_parameters is set; patterns then match a router by its weight's name
    classifies: bool = False  # whether its task is SEQ_CLS

    @classmethod
    def read(cls, folder: Path) -> Self:
        fields = Fields.read(folder / ADAPTER_CONFIG)
        if (kind := fields.text("peft_type", "LORA")).upper() != "LORA":
            raise UnsupportedError(f'peft_type in {fields.where} is "{kind}"; zoo applies only LORA')
        unsupported = [key for key, value in fields.values.items() if key not in _KNOWN and value and value != "none"]
        if fields.values.get("init_lora_weights") not in _INITS:
            unsupported.append("init_lora_weights")
        if unsupported:
            key = unsupported[0]
            raise UnsupportedError(
                f"{fields.where} sets {key} to {fields.values[key]!r}, which zoo does not implement; "
                "merge the adapter with peft, and load the merged checkpoint"
            )
        if (task := fields.text("task_type", "")) in _TASKS_WITH_A_HEAD:
            raise UnsupportedError(f'task_type in {fields.where} is "{task}", whose head zoo\'s models do not have')
        patterns = {key: fields.section(key).values for key in ("rank_pattern", "alpha_pattern")}
        for key, pattern in patterns.items():
            if not all(isinstance(value, numbers.Real) for value in pattern.values()):
                fields.refuse(key, "an object of numbers")
        modules = fields.values.get("modules_to_save") or []
        if not isinstance(modules, list) or not all(isinstance(name, str) for name in modules):
            fields.refuse("modules_to_save", "a list of names")
        if task == "SEQ_CLS" and "score" not in modules:  # peft saves the head whether it is listed or not.
            modules = [*modules, "score"]
        if (dropout := fields.number("lora_dropout", 0, zero=True)) > 1:
            fields.refuse("lora_dropout", "from 0 to 1")
        return cls(
            folder, fields.text("base_model_name_or_path", "") or None, fields.text("revision", "") or None,
            fields.integer("r", 8), fields.number("lora_alpha", 8, zero=True), dropout,
            fields.flag("use_rslora", False),
            patterns["rank_pattern"], patterns["alpha_pattern"], tuple(modules),
            Targets.read(fields), _read_token_indices(fields),
            fields.flag("ensure_weight_tying", False), fields.text("peft_version", "0"),
            bool(fields.values.get("target_parameters")), task == "SEQ_CLS",
        )  # fmt: skip

    def tensors(self) -> list[StoredTensor]:
        path = self.folder / ADAPTER_WEIGHTS
        if not os.path.lexists(path):
            refuse_other_formats((file.name for file in self.folder.glob("adapter_model.*")), self.folder)
            raise CheckpointError(f"{self.folder} has no {ADAPTER_WEIGHTS}; download it again")
        return read_tensors(path)

    def scale(self, name: str, rank: int) -> float:
        """Returns the LoRA scale of the named layer, and checks the rank of its factors against the config."""
        if rank != (expected := by_pattern(self.rank_pattern, name, self.rank)):
            raise CheckpointError(
                f"the factors of {name} have rank {rank}, and {self.folder / ADAPTER_CONFIG} gives it {expected}; "
                "is that the adapter's own config?"
            )
        return scale_of(by_pattern(self.alpha_pattern, name, self.alpha), rank, self.rslora)

    def saves(self, name: str) -> bool:
        """Whether this weight belongs to one of `modules_to_save`, which peft matches by any ending."""
        return any(f"{module}." in name for module in self.modules_to_save)


def _read_token_indices(fields: Fields) -> dict[str, tuple[int, ...]]:
    """Returns the trained rows by table. peft takes a list for the embedding, or an object with a list per layer."""
    key = "trainable_token_indices"
    if isinstance(fields.values.get(key), Mapping):
        section = fields.section(key)
        by_table = {f"{layer.rpartition('.')[2]}.weight": section.integers(layer) for layer in section.values}
    else:
        by_table = {EMBEDDING: fields.integers(key)}
    if by_table.keys() - {EMBEDDING, HEAD}:
        raise UnsupportedError(f"{key} in {fields.where} names a layer other than embed_tokens and lm_head")
    if any(len(set(indices)) < len(indices) for indices in by_table.values()):
        fields.refuse(key, "without repeated ids")
    return {table: indices for table, indices in by_table.items() if indices}
