"""The small files that say how a model's input is made and its output sampled."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

TEMPLATES_FOLDER = "additional_chat_templates"
BYTE_PAIR_FILES = ("vocab.json", "merges.txt")  # A tokenizer.json holds all that these do.
INPUT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    *BYTE_PAIR_FILES,
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)


def input_files_in(folder: Path) -> list[str]:
    """The names, relative to the folder, of the input files that it has."""
    named_templates = sorted(f"{TEMPLATES_FOLDER}/{path.name}" for path in folder.glob(f"{TEMPLATES_FOLDER}/*.jinja"))
    return [name for name in INPUT_FILES if (folder / name).is_file()] + named_templates


def needed_among(names: Collection[str]) -> list[str]:
    """Those of a repository's files that the readers of input would open."""
    surplus = BYTE_PAIR_FILES if "tokenizer.json" in names else ()
    named_templates = sorted(name for name in names if PurePosixPath(f"/{name}").match(f"/{TEMPLATES_FOLDER}/*.jinja"))
    return [name for name in INPUT_FILES if name in names and name not in surplus] + named_templates
