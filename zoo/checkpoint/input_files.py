"""A checkpoint's input files: its tokenizer, chat templates, and processor, generation and retrieval settings."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from zoo.errors import CheckpointError
from zoo.fields import OPENING_BYTES, refuse_dangling_link, refuse_stand_in

TEMPLATES_FOLDER = "additional_chat_templates"
BYTE_PAIR_FILES = ("vocab.json", "merges.txt")  # A tokenizer.json holds all that these do.
VOCABULARY_FILES = ("tokenizer.json", *BYTE_PAIR_FILES)
TOKEN_SETTINGS_FILES = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
# The sections of processor_config.json, and the file that holds each in older checkpoints.
PROCESSOR_FILES = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
SENTENCE_TRANSFORMERS_FILES = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
    "1_LogitScore/config.json",
    "2_Normalize/config.json",
)
INPUT_FILES = (
    "generation_config.json",
    *VOCABULARY_FILES,
    *TOKEN_SETTINGS_FILES,
    *TEMPLATE_FILES,
    *PROCESSOR_FILES.values(),
    "processor_config.json",
    *SENTENCE_TRANSFORMERS_FILES,
)


def input_files_in(folder: Path) -> list[str]:
    """Returns the names, relative to the folder, of the input files that it has."""
    named_templates = sorted(f"{TEMPLATES_FOLDER}/{path.name}" for path in folder.glob(f"{TEMPLATES_FOLDER}/*.jinja"))
    return [name for name in INPUT_FILES if os.path.lexists(folder / name)] + named_templates


def needed_among(names: Collection[str]) -> list[str]:
    """Returns the input files among `names` that zoo would open."""
    surplus = BYTE_PAIR_FILES if "tokenizer.json" in names else ()
    named_templates = sorted(name for name in names if PurePosixPath(f"/{name}").match(f"/{TEMPLATES_FOLDER}/*.jinja"))
    return [name for name in INPUT_FILES if name in names and name not in surplus] + named_templates


def sound_input_files(folder: Path) -> dict[str, Path]:
    """Returns the folder's usable input files by name.

    A dangling link, or a placeholder such as a Git LFS pointer, raises if zoo needs that file and is skipped otherwise.
    sentence-transformers' files are not checked, so that a fault in them stops only the methods that follow them.
    """
    names = input_files_in(folder)
    paths = {}
    for name in names:
        if name in SENTENCE_TRANSFORMERS_FILES:
            paths[name] = folder / name
            continue
        try:
            refuse_dangling_link(folder / name)
            refuse_stand_in(folder / name, _read(folder / name, OPENING_BYTES))
        except CheckpointError:
            if name in needed_among(names):
                raise
        else:
            paths[name] = folder / name
    return paths


def read_files(paths: Mapping[str, Path]) -> dict[str, bytes]:
    files = {}
    for name, path in paths.items():
        try:
            files[name] = _read(path)
        except CheckpointError:
            if name not in SENTENCE_TRANSFORMERS_FILES:
                raise
    return files


def _read(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
