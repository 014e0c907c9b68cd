"""Write a full-size checkpoint with a published model's config, names and tokenizer, and random weights.

Such a checkpoint is for measuring speed and memory; the text that it generates is noise. Writing it holds no more than
a hundred megabytes at a time.
"""

import json
import math
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from tqdm import tqdm

import zoo
from tests.published import config_of, copy_metadata
from zoo.checkpoint.tensors import INDEX, SINGLE
from zoo.models.layers.lookup import HostTensor, host_tensors_of
from zoo.models.layers.norms import LayerNorm, RMSNorm
from zoo.sizes import format_size

MARKER = "SYNTHETIC.txt"
_SHARD_BYTES = 5 * 10**9
_CHUNK = 1 << 20

Shapes = Mapping[str, tuple[int, ...]]


def _bf16_bytes(shapes: Shapes) -> int:
    return 2 * sum(map(math.prod, shapes.values()))


def _mean(name: str, module: torch.nn.Module) -> float:
    """The mean of a parameter's random values. A `dt_bias` of -4 makes the delta rule remember about fifty tokens."""
    if name.endswith(".dt_bias"):
        return -4.0
    return float(
        name.endswith(".weight")
        and isinstance(module, (LayerNorm, RMSNorm))
        and not getattr(module, "zero_centered", False)
    )


def _header(shapes: Shapes, integers: Collection[str] = ()) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape in shapes.items():
        dtype, size = ("I64", 8) if name in integers else ("BF16", 2)
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [offset, offset := offset + size * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_tables(path: Path, tensors: Mapping[str, HostTensor]) -> None:
    """The rows of n-gram tables are holes in a sparse file, so they are zeros and take no disk."""
    integers = {name: x.whole() for name, x in tensors.items() if x.dtype == torch.int64}
    tables = {name: x.shape for name, x in tensors.items() if name not in integers}
    with path.open("wb") as file:
        file.write(_header({name: tuple(x.shape) for name, x in integers.items()} | tables, integers))
        file.writelines(x.numpy().tobytes() for x in integers.values())
        file.truncate(file.tell() + _bf16_bytes(tables))


def _write_shard(
    path: Path, shapes: Shapes, network: torch.nn.Module, generator: torch.Generator, progress: tqdm
) -> None:
    # Tensors are random slices of one buffer of noise: drawing every value would take ten times as long as writing it.
    noise = torch.normal(0, 0.02, (16 * _CHUNK,), generator=generator).bfloat16()
    with path.open("wb") as file:
        file.write(_header(shapes))
        for name, shape in shapes.items():
            mean = _mean(name, network.get_submodule(name.rpartition(".")[0]))
            for done in range(0, math.prod(shape), _CHUNK):
                start = int(torch.randint(len(noise) - _CHUNK, (), generator=generator))
                values = noise[start : start + min(_CHUNK, math.prod(shape) - done)] + mean
                progress.update(file.write(values.view(torch.uint8).numpy().data))


def synthesize(
    source: Path, target: Path, seed: int = 0, layers: int | None = None, inputs: Path | None = None, **changes: object
) -> None:
    """Write the model of `source`'s config into `target`, which appears whole or not at all.

    `layers` keeps only the first blocks. `inputs` is another folder to take the tokenizer and its settings from.
    `changes` replace keys of the decoder's config.
    """
    if target.exists():
        raise FileExistsError(f"{target} exists; remove it, or choose another folder")
    config = config_of(source, layers, **changes)
    network = zoo.from_config(config, device="meta").network
    shapes = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    target.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(target.parent).free) < _bf16_bytes(shapes) * 1.05:
        raise OSError(f"{target} needs {format_size(_bf16_bytes(shapes))}, and {format_size(free)} is free")

    shards: list[dict[str, tuple[int, ...]]] = [{}]
    for name, shape in shapes.items():
        if _bf16_bytes(shards[-1]) > _SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
    tables = dict(host_tensors_of(network))
    files: list[Collection[str]] = [*shards, *[tables] * bool(tables)]
    names = [f"model-{i + 1:05}-of-{len(files):05}.safetensors" for i in range(len(files))] if files[1:] else [SINGLE]

    generator = torch.Generator().manual_seed(seed)
    with (
        tempfile.TemporaryDirectory(dir=target.parent) as scratch,
        tqdm(total=_bf16_bytes(shapes), unit="B", unit_scale=True, disable=None) as progress,
    ):
        folder = Path(scratch, "partial", "checkpoint")  # Too deep for `zoo list` to find.
        copy_metadata(inputs or source, folder)
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        (folder / MARKER).write_text(f"The weights here are random (seed {seed}). Only the sizes are a real model's.\n")
        for name, shard in zip(names, shards, strict=False):
            _write_shard(folder / name, shard, network, generator, progress)
        if tables:
            _write_tables(folder / names[-1], tables)
        if files[1:]:
            weight_map = {tensor: name for name, shard in zip(names, files, strict=True) for tensor in shard}
            (folder / INDEX).write_text(
                json.dumps({"metadata": {"total_size": _bf16_bytes(shapes)}, "weight_map": weight_map})
            )
        folder.rename(target)
