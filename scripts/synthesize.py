"""Write a full-size checkpoint with a published model's config, names and tokenizer, and random weights.

    python -m scripts.synthesize Qwen3-VL-4B-Instruct weights/Qwen3-VL-4B

It measures speed and memory; what it writes is noise. No more than a hundred megabytes are held at a time.
"""

import json
import math
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import click
import torch
from tqdm import tqdm

import zoo
from scripts.published import Unavailable, config_of, copy_metadata, metadata
from zoo.checkpoint.tensors import INDEX, SINGLE
from zoo.models.layers.weights import LayerNorm, RMSNorm
from zoo.sizes import format_size

MARKER = "SYNTHETIC.txt"
_SHARD_BYTES = 5 * 10**9
_CHUNK = 1 << 20

Shapes = Mapping[str, tuple[int, ...]]


def _bytes(shapes: Shapes) -> int:
    return 2 * sum(map(math.prod, shapes.values()))


def _centre(name: str, module: torch.nn.Module) -> float:
    """What a parameter's values scatter around. Gates of -4 give the delta rule a memory of some fifty tokens."""
    if name.endswith(".dt_bias"):
        return -4.0
    return float(
        name.endswith(".weight")
        and isinstance(module, (LayerNorm, RMSNorm))
        and not getattr(module, "zero_centered", False)
    )


def _write_shard(
    path: Path, shapes: Shapes, network: torch.nn.Module, generator: torch.Generator, progress: tqdm
) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [offset, offset := offset + 2 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    # Windows onto one stretch of noise: drawing every value would take ten times as long as writing it.
    noise = torch.normal(0, 0.02, (16 * _CHUNK,), generator=generator).bfloat16()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            mean = _centre(name, network.get_submodule(name.rpartition(".")[0]))
            for done in range(0, math.prod(shape), _CHUNK):
                start = int(torch.randint(len(noise) - _CHUNK, (), generator=generator))
                values = noise[start : start + min(_CHUNK, math.prod(shape) - done)] + mean
                progress.update(file.write(values.view(torch.uint8).numpy().data))


def synthesize(
    source: Path, target: Path, seed: int = 0, layers: int | None = None, inputs: Path | None = None
) -> None:
    """The folder appears whole or not at all."""
    if target.exists():
        raise click.ClickException(f"{target} exists; remove it, or choose another folder")
    config = config_of(source, layers)
    network = zoo.from_config(config, device="meta").network
    shapes = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    target.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(target.parent).free) < _bytes(shapes) * 1.05:
        raise click.ClickException(f"it needs {format_size(_bytes(shapes))}, and {format_size(free)} is free")

    shards: list[dict[str, tuple[int, ...]]] = [{}]
    for name, shape in shapes.items():
        if _bytes(shards[-1]) > _SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
    names = (
        [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))] if shards[1:] else [SINGLE]
    )

    generator = torch.Generator().manual_seed(seed)
    with (
        tempfile.TemporaryDirectory(dir=target.parent) as scratch,
        tqdm(total=_bytes(shapes), unit="B", unit_scale=True, disable=None) as progress,
    ):
        folder = Path(scratch, "partial", "checkpoint")  # Too deep for `zoo list` to find.
        copy_metadata(inputs or source, folder)
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        (folder / MARKER).write_text(f"The weights here are random (seed {seed}). Only the sizes are a real model's.\n")
        for name, shard in zip(names, shards, strict=True):
            _write_shard(folder / name, shard, network, generator, progress)
        if shards[1:]:
            where = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
            (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": _bytes(shapes)}, "weight_map": where}))
        folder.rename(target)


@click.command()
@click.argument("source")
@click.argument("target", type=click.Path(path_type=Path))
@click.option("--seed", default=0)
@click.option("--layers", type=click.IntRange(1), help="Keep only this many blocks of the decoder.")
@click.option("--inputs-from", help="Take the tokenizer, template and pixel settings from this other source.")
def main(source: str, target: Path, seed: int, layers: int | None, inputs_from: str | None) -> None:
    """SOURCE is the name of a Qwen repository, or a folder with a config.json."""
    try:
        own, inputs = (
            Path(name) if Path(name).is_dir() else metadata(name) for name in (source, inputs_from or source)
        )
        synthesize(own, target, seed, layers, inputs)
    except (Unavailable, zoo.ZooError, OSError) as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
