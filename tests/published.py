"""The small files of published Qwen checkpoints (configs, indexes, templates, tokenizer), without their weights.

They come from the folder that ZOO_QWEN_METADATA names, which has a subfolder for each repository, or else from the hub.
"""

import functools
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub

from zoo.fields import Fields
from zoo.inputs.byte_pairs import byte_pair_definition


class Unavailable(Exception):
    pass


def metadata_root() -> Path | None:
    return Path(root) if (root := os.environ.get("ZOO_QWEN_METADATA")) else None


def metadata(name: str) -> Path:
    """The folder with the small files of Qwen/`name`."""
    if (root := metadata_root()) and (found := [*root.glob(name), *root.glob(f"*/{name}")]):
        return found[0]
    try:
        return Path(huggingface_hub.snapshot_download(f"Qwen/{name}", allow_patterns=["*.json", "*.jinja"]))
    except Exception as error:
        reason = type(error).__name__
        raise Unavailable(f"Qwen/{name} is not in ZOO_QWEN_METADATA, and the hub did not give it ({reason})") from error


def config_of(folder: Path, layers: int | None = None, **changes: Any) -> dict[str, Any]:
    """The config.json in `folder`, cut to its first `layers` blocks, with these changes to the decoder's keys."""
    config = dict(Fields.read(folder / "config.json").values)
    text = config.get("text_config") or config
    text.update(changes)
    if layers is not None:
        text["num_hidden_layers"] = layers
        if text.get("layer_types"):
            text["layer_types"] = text["layer_types"][:layers]
    return config


@functools.cache
def _qwen3_tokenizer() -> str:
    root = metadata_root()
    if root is None or not (folder := root / "tokenizers/qwen3").is_dir():
        return (metadata("Qwen3-0.6B") / "tokenizer.json").read_text("utf-8")
    merges = re.findall(r"(\S+) (\S+)", (folder / "merges.txt").read_text("utf-8").partition("\n")[2])
    added = json.loads((folder / "tokenizer_config.json").read_bytes())["added_tokens_decoder"]
    return json.dumps(byte_pair_definition(json.loads((folder / "vocab.json").read_bytes()), merges, added))


def _tokenizer_for(settings: Path) -> str:
    """A tokenizer.json with Qwen3's vocabulary and the control tokens of `settings`. For Qwen3.5 it is a stand-in."""
    added = json.loads(settings.read_bytes()).get("added_tokens_decoder")
    qwen3 = json.loads(_qwen3_tokenizer())["model"]
    if not added or (first := min(map(int, added))) == len(qwen3["vocab"]):
        return _qwen3_tokenizer()
    filler = {f"<unused{index}>": index for index in range(len(qwen3["vocab"]), first)}
    return json.dumps(byte_pair_definition(qwen3["vocab"] | filler, qwen3["merges"], added))


def copy_metadata(source: Path, target: Path) -> None:
    """Copy the small files but the weights' index, and add a tokenizer.json if there are only settings for one."""
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.suffix in (".json", ".jinja") and not path.name.startswith(("model.", "tensors.")):
            shutil.copyfile(path, target / path.name)
    if (target / "tokenizer_config.json").exists() and not (target / "tokenizer.json").exists():
        (target / "tokenizer.json").write_text(_tokenizer_for(target / "tokenizer_config.json"), "utf-8")
