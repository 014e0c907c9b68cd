"""An adapter's folder, and its adapter_config.json as peft writes it."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from zoo.checkpoint.formats import refuse_other_formats
from zoo.checkpoint.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from zoo.errors import CheckpointError, UnsupportedError
from zoo.fields import Fields
from zoo.transforms.targets import by_pattern, scale_of

# These are read, or only say which tensors the file has, how it was made, or what it is for.
_KNOWN = {
    "peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
    "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
    "init_lora_weights", "eva_config", "ensure_weight_tying", "megatron_core", "qalora_group_size", "runtime_config",
}  # fmt: skip
_INITS = (True, False, None, "gaussian", "eva", "orthogonal")  # The others also change the base's weights.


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
    keeps_tie: bool
    version: str
    has_parameters: bool  # whether peft saw bare parameters, whose names are then those that patterns match

    @classmethod
    def read(cls, folder: Path) -> Self:
        fields = Fields.read(folder / ADAPTER_CONFIG)
        if (kind := fields.text("peft_type", "LORA")).upper() != "LORA":
            raise UnsupportedError(f'peft_type in {fields.where} is "{kind}"; zoo applies only LORA')
        unknown = [key for key, value in fields.values.items() if key not in _KNOWN and value and value != "none"]
        for key in unknown + ["init_lora_weights"] * (fields.values.get("init_lora_weights") not in _INITS):
            raise UnsupportedError(
                f"{fields.where} sets {key} to {fields.values[key]!r}, which zoo does not implement; "
                "merge the adapter with peft, and load the merged checkpoint"
            )
        if not (folder / ADAPTER_WEIGHTS).exists():
            refuse_other_formats((path.name for path in folder.glob("adapter_model.*")), folder)
            raise CheckpointError(f"{folder} has no {ADAPTER_WEIGHTS}; download it again")
        patterns = {key: fields.section(key).values for key in ("rank_pattern", "alpha_pattern")}
        for key, own in patterns.items():
            if not all(isinstance(value, numbers.Real) for value in own.values()):
                fields.refuse(key, "an object of numbers")
        modules = fields.values.get("modules_to_save") or []
        if not isinstance(modules, list) or not all(isinstance(name, str) for name in modules):
            fields.refuse("modules_to_save", "a list of names")
        if (dropout := fields.number("lora_dropout", 0, zero=True)) > 1:
            fields.refuse("lora_dropout", "from 0 to 1")
        return cls(
            folder, fields.text("base_model_name_or_path", "") or None, fields.text("revision", "") or None,
            fields.integer("r", 8), fields.number("lora_alpha", 8, zero=True), dropout,
            fields.flag("use_rslora", False),
            patterns["rank_pattern"], patterns["alpha_pattern"], tuple(modules),
            fields.flag("ensure_weight_tying", False), fields.text("peft_version", "0"),
            bool(fields.values.get("target_parameters")),
        )  # fmt: skip

    def scale(self, name: str, rank: int) -> float:
        """For the layer of this name, whose factors have this rank."""
        if rank != (expected := by_pattern(self.rank_pattern, name, self.rank)):
            raise CheckpointError(
                f"the factors of {name} have rank {rank}, and {self.folder / ADAPTER_CONFIG} gives it {expected}; "
                "is that the adapter's own config?"
            )
        return scale_of(by_pattern(self.alpha_pattern, name, self.alpha), rank, self.rslora)

    def saves(self, name: str) -> bool:
        """Whether this weight belongs to one of `modules_to_save`, which peft matches by any ending."""
        return any(f"{module}." in name for module in self.modules_to_save)
