"""The files in which sentence-transformers describes a checkpoint's pipeline: its prompts, limits and pooling."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from zoo.errors import CheckpointError, UnsupportedError
from zoo.fields import Fields, Folder, read_json

# Before version 6, each pooling mode was a flag. Several are joined in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLING_KEYS = {*_POOLING_FLAGS, "pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"}
_TRANSFORMER_KEYS = {
    "max_seq_length", "transformer_task", "modality_config", "module_output_name", "processing_kwargs", "unpad_inputs",
}  # fmt: skip
_CHAINS = (
    ("Transformer", "Pooling"),
    ("Transformer", "Pooling", "Normalize"),
    ("Transformer", "LogitScore"),
    ("Transformer",),
)
_OUTPUTS = ("last_hidden_state", "logits")


@dataclass(frozen=True)
class Pipeline:
    """What sentence-transformers does with this folder. A cross-encoder is one without `pooling`."""

    prompts: Mapping[str, str]
    default_prompt: str
    max_length: int | None
    dimensions: int | None
    pooling: tuple[str, ...]
    pools_prompt: bool
    score_tokens: tuple[int, ...]  # the token for a match, and perhaps the one against it
    template_options: Mapping[str, Any] | None  # None if inputs pass through no chat template
    has_text_parts: bool  # whether the template expects a list of parts also for plain text

    @classmethod
    def read(cls, folder: Folder, config: Fields, tokenizer: Fields) -> Self | None:
        """`config` is config.json, and `tokenizer` is tokenizer_config.json."""
        if os.path.lexists(folder / "modules.json"):
            modules = _read_modules(folder)
        elif "sentence_transformers" in config:  # Cross-encoders had no modules.json before version 5.4.
            modules = {}
        else:
            return None
        model = Fields.read(folder / "config_sentence_transformers.json", optional=True)
        if (kind := model.text("model_type", "CrossEncoder")) not in ("SentenceTransformer", "CrossEncoder"):
            raise UnsupportedError(f"{model.where} describes a {kind}; zoo runs SentenceTransformer and CrossEncoder")
        prompts = {name: model.section("prompts").text(name, "") for name in model.section("prompts").values}
        prompts = {"query": "", "document": ""} | prompts
        if (default := model.text("default_prompt_name", "")) and default not in prompts:
            model.refuse("default_prompt_name", f"one of its prompts: {', '.join(prompts)}")

        transformer = Fields.read(folder / "sentence_bert_config.json", optional=True)
        _refuse_others(transformer, _TRANSFORMER_KEYS)
        processing = transformer.section("processing_kwargs")
        _refuse_others(processing, ("text", "chat_template"))
        text = processing.section("text")
        _refuse_others(text, ("max_length", "padding", "pad_to_multiple_of", "truncation"))
        if text.values.get("truncation", True) not in (True, "longest_first"):
            text.refuse("truncation", "true")
        template = processing.section("chat_template")
        _refuse_others(template, template.values.keys() - {"max_length", "truncation", "continue_final_message"})
        if not template.flag("restore_suffix", True):
            template.refuse("restore_suffix", "true")
        modalities = _read_modalities(transformer)
        limits = ((text, "max_length"), (transformer, "max_seq_length"), (tokenizer, "model_max_length"))

        pooling = modules.get("Pooling")
        score = modules.get("LogitScore", Fields({}, ""))
        score_tokens = [score.integer("true_token_id", least=0)] if "LogitScore" in modules else []
        score_tokens += [score.integer("false_token_id", least=0)] if "false_token_id" in score else []
        return cls(
            prompts,
            prompts.get(default, ""),
            next((fields.integer(key) for fields, key in limits if key in fields), None),
            model.integer("truncate_dim") if "truncate_dim" in model else None,
            _read_pooling(pooling) if pooling else (),
            pooling.flag("include_prompt", True) if pooling else True,
            tuple(score_tokens),
            dict(template.values) if "message" in modalities else None,
            modalities.section("message").values.get("format") == "structured",
        )


def _read_modules(folder: Folder) -> dict[str, Fields]:
    """Returns the settings of each module after the transformer, by the name of its class."""
    path = folder / "modules.json"
    entries = _read_list(path)
    names = tuple(entry.text("type").rpartition(".")[2] for entry in entries)
    for entry, name in zip(entries, names, strict=True):
        if not entry.text("type").startswith("sentence_transformers.") or not any(name in chain for chain in _CHAINS):
            raise UnsupportedError(f"{path} has the module {entry.text('type')}, which zoo does not implement")
    if names not in _CHAINS:
        known = "; ".join(", ".join(chain) for chain in _CHAINS)
        raise UnsupportedError(f"{path} has the modules {', '.join(names) or 'none'}; zoo runs these chains: {known}")
    modules = {}
    for index, (entry, name) in enumerate(zip(entries, names, strict=True)):
        usual = f"{index}_{name}" if index else ""
        if entry.text("path", "") != usual:
            raise UnsupportedError(f'{path} keeps {name} in "{entry.text("path", "")}"; zoo reads it from "{usual}"')
        if index:
            settings = folder / f"{usual}/config.json"
            if name != "Normalize" and not settings.exists():
                raise CheckpointError(f"{path} needs {usual}/config.json, which is missing; download it again")
            modules[name] = Fields.read(settings, optional=True)
    for key in ("module_input_name", "module_output_name"):
        if (normalize := modules.get("Normalize")) and normalize.values.get(key) not in (None, "sentence_embedding"):
            normalize.refuse(key, '"sentence_embedding"')
    return modules


def _read_list(path: Path) -> list[Fields]:
    entries = read_json(path)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise CheckpointError(f"{path} must hold a JSON list of objects")
    return [Fields(entry, f"module {index} of {path}") for index, entry in enumerate(entries)]


def _read_modalities(transformer: Fields) -> Fields:
    modalities = transformer.section("modality_config")
    for modality in map(modalities.section, modalities.values):
        if modality.text("method") != "forward":
            modality.refuse("method", '"forward"')
        if modality.values.get("method_output_name") not in _OUTPUTS:
            modality.refuse("method_output_name", " or ".join(_OUTPUTS))
    return modalities


def _read_pooling(pooling: Fields) -> tuple[str, ...]:
    _refuse_others(pooling, _POOLING_KEYS)
    flagged = [mode for key, mode in _POOLING_FLAGS.items() if pooling.flag(key, False)]
    given = pooling.values.get("pooling_mode") or flagged or "mean"
    modes = tuple(given) if isinstance(given, list) else (given,)
    for mode in modes:
        if mode not in _POOLING_FLAGS.values():
            known = ", ".join(_POOLING_FLAGS.values())
            raise UnsupportedError(f"{pooling.where} asks for the pooling mode {mode!r}; zoo implements {known}")
    return modes


def _refuse_others(fields: Fields, known: Collection[str]) -> None:
    for key, value in fields.values.items():
        if value and key not in known:
            raise UnsupportedError(f"{fields.where} sets {key} to {value!r}, which zoo does not implement")
