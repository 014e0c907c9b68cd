"""Features of 8-frame clips on the CPU, beside transformers in bf16 and fp32; and the patch embedding alone."""

import json
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import av
import click
import numpy as np
import torch
import torch.nn.functional as F

import zoo
from benchmarks.common.contenders import TRANSFORMERS_BF16, TRANSFORMERS_FP32, ZOO, ZOO_BF16
from benchmarks.common.measure import Figures, describe_machine, run_contenders, seconds, time_in_turns
from benchmarks.common.options import contender_option, count_option, folder_argument
from tests.oracle import load_transformers
from tests.process_memory import peak_memory
from zoo.kernels.cpu.processor import has

FRAMES, SIDE, TEXT = 8, 224, "Describe this clip."

# Video files -> the last token's final hidden state for each.
Extract = Callable[[Sequence[str]], torch.Tensor]


def _write_clip(path: Path, seed: int) -> str:
    """Write two seconds of a moving random texture as H.264, and return the path."""
    texture = (
        np.random.default_rng(seed).integers(0, 256, (SIDE // 8, SIDE // 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    )
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=30)
        stream.width = stream.height = SIDE
        for index in range(60):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(texture, index, 1), format="rgb24")))
        container.mux(stream.encode())
    return str(path)


def _chats(files: Sequence[str], **options: int) -> list[list[dict[str, object]]]:
    parts = ([{"type": "video", "video": file, **options}, {"type": "text", "text": TEXT}] for file in files)
    return [[{"role": "user", "content": content}] for content in parts]


def _zoo_extractor(folder: Path, dtype: torch.dtype | None) -> Extract:
    model = zoo.load(folder, device="cpu", dtype=dtype)
    return lambda files: model.features(_chats(files, num_frames=FRAMES))["final"]


def _transformers_extractor(folder: Path, dtype: torch.dtype) -> Extract:
    import transformers
    from transformers.video_utils import load_video

    model = load_transformers(folder, dtype).model  # Without the LM head, which zoo does not run either.
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def sample(metadata: object, **_: object) -> object:
        return processor.video_processor.sample_frames(metadata, num_frames=FRAMES)

    def extract(files: Sequence[str]) -> torch.Tensor:
        videos, metadata = zip(
            *(load_video(file, backend="pyav", sample_indices_fn=sample) for file in files), strict=True
        )
        text = processor.apply_chat_template(_chats(files), add_generation_prompt=True, tokenize=False)
        options = {"do_sample_frames": False, "cap_pixels_per_frame": False, "return_tensors": "pt"}
        inputs = processor(text=text, videos=list(videos), video_metadata=list(metadata), **options)
        return model(**inputs, use_cache=False).last_hidden_state[:, -1]

    return extract


def _measure(contender: str, folder: Path, clips: int) -> Figures:
    if contender in (ZOO, ZOO_BF16):
        extract = _zoo_extractor(folder, torch.bfloat16 if contender == ZOO_BF16 else None)
    else:
        extract = _transformers_extractor(folder, torch.bfloat16 if contender == TRANSFORMERS_BF16 else torch.float32)
    is_slow = contender == TRANSFORMERS_BF16 and not has("avx512bf16")
    if is_slow:
        clips = 1  # Without instructions for bf16 a clip can take a minute, and a batch is no faster.
    with tempfile.TemporaryDirectory() as scratch:
        files = [_write_clip(Path(scratch, f"{index}.mp4"), index) for index in range(clips)]
        if not is_slow:
            extract(files[:1])  # Touches the weights and compiles the kernels.
        return {"clips": clips / seconds(partial(extract, files)), "memory": peak_memory()}


def _patch_embedding(folder: Path) -> dict[str, float]:
    """Seconds to embed the patches of one clip: in zoo, as a convolution and as a matrix product."""
    tower = zoo.load(folder, device="cpu").network.require_tower()
    layer, config = tower.patch_embed["proj"], tower.config
    patches = torch.randn(FRAMES // config.temporal_patch_size * (SIDE // config.patch_size) ** 2, config.patch_values)
    works: dict[str, Callable[[], object]] = {ZOO: partial(layer, patches)}
    for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        x, weight, bias = (tensor.to(dtype) for tensor in (patches, *layer.parameters()))
        works[f"Conv3d {name}"] = partial(F.conv3d, x.view(-1, *weight.shape[1:]), weight, bias, weight.shape[2:])
        works[f"F.linear {name}"] = partial(F.linear, x, weight.flatten(1), bias)
    return dict(zip(works, time_in_turns(list(works.values()), rounds=5), strict=True))


@click.command()
@folder_argument
@count_option("--rounds", 3)
@count_option("--clips", 4)
@contender_option
@torch.no_grad()
def main(folder: Path, rounds: int, clips: int, contender: str | None) -> None:
    """Benchmark the vision checkpoint in FOLDER. Figures are medians over the rounds, with video decoding."""
    if contender:
        click.echo(json.dumps(_measure(contender, folder, clips)))
        return
    embedding = _patch_embedding(folder)
    arguments = [str(folder), f"--clips={clips}"]
    figures = run_contenders("features", arguments, [ZOO, ZOO_BF16, TRANSFORMERS_BF16, TRANSFORMERS_FP32], rounds)
    click.echo(f"{folder.name} on {describe_machine()}\n\n| | Clips/s | Peak memory, GB |\n| --- | --- | --- |")
    for name, row in figures.items():
        click.echo(f"| {name} | {row['clips']:.3f} | {row['memory'] / 1e9:.2f} |")
    click.echo()
    for ours, theirs in ((ZOO_BF16, TRANSFORMERS_BF16), (ZOO, TRANSFORMERS_FP32)):
        speed, memory = (figures[ours][key] / figures[theirs][key] for key in ("clips", "memory"))
        click.echo(f"{ours} has {speed:.2f}x the speed of {theirs}, in {memory:.0%} of its memory")
    click.echo("Patch embedding, ms: " + ", ".join(f"{name} {time * 1e3:.1f}" for name, time in embedding.items()))
