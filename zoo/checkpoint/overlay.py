"""One folder of input files, made of a checkpoint's and of those that were saved beside its adapter."""

import contextlib
import json
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from zoo.checkpoint.file_names import CONFIG
from zoo.checkpoint.input_files import (
    PROCESSOR_FILES,
    SENTENCE_TRANSFORMERS_FILES,
    TEMPLATE_FILES,
    TEMPLATES_FOLDER,
    VOCABULARY_FILES,
    sound_input_files,
)
from zoo.fields import Fields, has_tokenizer


@dataclass(frozen=True)
class Overlay:
    """A `zoo.fields.Folder` whose files lie in several places."""

    paths: Mapping[str, Path]
    base: Path  # whose config.json it shows

    def __truediv__(self, name: str, /) -> Path:
        missing_path = self.base / ".absent" / name
        if name == CONFIG:
            return self.base / name
        if name == TEMPLATES_FOLDER:
            inside = (path.parent for file, path in self.paths.items() if file.startswith(f"{name}/"))
            return next(inside, missing_path)
        return self.paths.get(name, missing_path)


@contextlib.contextmanager
def overlaid(base: Path, adapter: Path | None = None, left_out: Collection[str] = ()) -> Iterator[Overlay]:
    """Yields the base's input files with the adapter's over them. The paths are valid only within `with`.

    A base file is hidden if it would take precedence over the adapter's file for the same setting. Any other settings
    in the hidden file are written to a temporary folder, under their standard file names.
    """
    paths = {name: path for name, path in sound_input_files(base).items() if name not in left_out}
    derived: dict[str, bytes] = {}
    if adapter is not None and adapter != base:
        adapter_paths = sound_input_files(adapter)
        derived = _settings_to_keep(base, adapter)
        hidden = superseded(list(paths), adapter)
        paths = {name: path for name, path in paths.items() if name not in hidden} | adapter_paths
    with contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) if derived else base
        for name, contents in derived.items():
            paths[name] = scratch / name
            paths[name].parent.mkdir(exist_ok=True)
            paths[name].write_bytes(contents)
        yield Overlay(paths, base)


def superseded(names: list[str], newer: Path) -> set[str]:
    """Returns the input files among `names` that must not be read together with the files in `newer`."""
    hidden = set[str]()
    if has_tokenizer(newer):
        hidden |= {*VOCABULARY_FILES, "added_tokens.json"}
    if (newer / "tokenizer_config.json").exists():
        hidden.add("special_tokens_map.json")
    if _has_template_file(newer) or "chat_template" in _read(newer, "tokenizer_config.json"):
        hidden |= {*TEMPLATE_FILES, *(name for name in names if name.startswith(TEMPLATES_FOLDER))}
    if any(_has_processor(newer, section) for section in PROCESSOR_FILES):
        hidden.add("processor_config.json")
        hidden |= {name for section, name in PROCESSOR_FILES.items() if _has_processor(newer, section)}
    if (newer / "modules.json").exists():
        hidden |= {*SENTENCE_TRANSFORMERS_FILES}
    return hidden.intersection(names)


def _settings_to_keep(base: Path, adapter: Path) -> dict[str, bytes]:
    """Returns, as files, the template and pixel settings that the adapter lacks and whose base file is hidden."""
    kept = {}
    settings = _read(adapter, "tokenizer_config.json")
    if settings.values and "chat_template" not in settings and not any(map(_has_template_file, (adapter, base))):
        templates = _read(base, "tokenizer_config.json").values.get("chat_template")
        for entry in templates if isinstance(templates, list) else [{"name": "default", "template": templates}]:
            if isinstance(entry, dict) and isinstance(entry.get("template"), str):
                label = Path(str(entry.get("name"))).name
                name = "chat_template.jinja" if label == "default" else f"{TEMPLATES_FOLDER}/{label}.jinja"
                kept[name] = entry["template"].encode()
    if (adapter / "processor_config.json").exists() or any(_has_processor(adapter, key) for key in PROCESSOR_FILES):
        combined = _read(base, "processor_config.json")
        for section, name in PROCESSOR_FILES.items():
            if section in combined and not _has_processor(adapter, section):
                kept[name] = json.dumps(combined.values[section], indent=2).encode()
    return kept


def _read(folder: Path, name: str) -> Fields:
    return Fields.read(folder / name, optional=True)


def _has_template_file(folder: Path) -> bool:
    return any((folder / name).exists() for name in TEMPLATE_FILES)


def _has_processor(folder: Path, section: str) -> bool:
    return (folder / PROCESSOR_FILES[section]).exists() or section in _read(folder, "processor_config.json")
