"""The flags that several commands share, and the model that they name."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import click

from zoo.checkpoint.locate import locate
from zoo.cli.console import note
from zoo.errors import HubRefusedError, InputError
from zoo.extraction.manifest import parse_option
from zoo.generation.options import MAX_TOKENS, SPECULATIONS, Options, Sampling, parse_options
from zoo.inputs.frames import SELECTORS, FrameRate, Selection, choose
from zoo.inputs.sources import describe, explained, resolve
from zoo.kernels.op import BACKENDS
from zoo.loading.adapters import find_base
from zoo.loading.setup import read_config
from zoo.loading.stored import load
from zoo.model import Model
from zoo.models.config import Config
from zoo.transforms.quantization import FORMATS

DEFAULT_MODEL, SECOND_CHOICE = "Qwen3-0.6B", "SmolLM2-135M"

Command = TypeVar("Command", bound=Callable[..., Any])

device_flag = click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
kernels_flag = click.option("--kernels", type=click.Choice(BACKENDS), default="auto", show_default=True)
dtype_flag = click.option("--dtype", help="float32, float16 or bfloat16, for weights and activations.")
revision_flag = click.option("--revision", help="A branch, tag or commit on the hub.")
system_flag = click.option("--system", help="A system message.")
thinking_flag = click.option(
    "--thinking/--no-thinking", default=None, help="Think before answering.  [default: the model's]"
)

_VIDEO_FLAGS = [
    click.option("--fps", type=float, help="Take this many frames a second of video.  [default: 2]"),
    click.option("--num-frames", type=int, help="Take this many frames, evenly spread."),
    click.option("--indices", help="Take these frames, such as 0,12,-1."),
    click.option("--times", help="Take the frames shown at these seconds, such as 0,1.5."),
    click.option("--total-pixels", type=click.IntRange(1), help="The most pixels in all frames of a video together."),
]
_LOAD_FLAGS = [
    click.option("--max-pixels", type=int, help="Scale images and frames down to this many pixels; 1024 make a token."),
    click.option("--vision/--no-vision", default=True, help="Load the vision tower."),
    device_flag,
    dtype_flag,
    kernels_flag,
    click.option("--quantize", type=click.Choice(FORMATS), help="Narrow the weights as they load."),
    click.option("--adapter", help="A LoRA in peft's format: a folder or a hub id."),
    click.option("--max-memory", help="Stay within this much memory, such as 4GB, by streaming the weights."),
    click.option("--num-layers", type=int, help="Load only the first blocks."),
    click.option("--config", help="A config.json, or a model that has it, in place of the checkpoint's own."),
    click.option("--key-prefix", help="The prefix of the decoder's tensors, if the checkpoint has several."),
    revision_flag,
]
_CACHE_FLAGS = [
    click.option("--cache-memory", help="The limit for keys and values, such as 4GB."),
    click.option("--cache-dtype", help="The dtype of keys and values."),
    click.option("--prefix-memory", help="The limit for prompts that are kept for reuse; 0 for none.  [default: 1GB]"),
    click.option(
        "--speculate", type=click.Choice(SPECULATIONS), help="Draft tokens from the text, or with Qwen3.5's head."
    ),
]
_FLAGS = [
    system_flag,
    thinking_flag,
    click.option("--max-tokens", type=int, help=f"The most tokens to generate.  [default: {MAX_TOKENS}]"),
    click.option("--temperature", type=float, help="0 is greedy.  [default for all sampling flags: the model's]"),
    click.option("--top-k", type=int, help="Sample among this many tokens; 0 for all."),
    click.option("--top-p", type=float, help="Sample among the tokens that make up this probability."),
    click.option("--min-p", type=float, help="Drop tokens less likely than this share of the likeliest."),
    click.option("--presence-penalty", type=float, help="Subtracted from the logits of tokens already generated."),
    click.option("--repetition-penalty", type=float, help="Divides the logits of tokens already seen."),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
    click.option("--stop", multiple=True, help="End the answer before this text. Repeatable."),
    click.option("--ignore-eos", is_flag=True, help="Go on past the end of the turn."),
    *_VIDEO_FLAGS,
    *_LOAD_FLAGS,
    *_CACHE_FLAGS,
]


def _together(flags: list[Any]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda decorated, flag: flag(decorated), reversed(flags), command)


generation_flags, video_flags, load_flags = _together(_FLAGS), _together(_VIDEO_FLAGS), _together(_LOAD_FLAGS)
cache_flags = _together(_CACHE_FLAGS)


def load_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the flags that are keywords of `load`."""
    return {name: flags[name] for name in inspect.signature(load).parameters if name in flags}


def check_config(name: str, loading: Mapping[str, Any], approve: Callable[[Config], object]) -> Path:
    """Show `approve` the config before any weights are downloaded. Returns where they are."""
    base, revision, _ = find_base(name, loading["revision"], loading["adapter"])
    if loading["config"] is None:
        return locate(base, revision, approve)
    approve(read_config(loading["config"])[0])
    return locate(base, revision, None)


def video_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """What `video_flags` collected, as the keys of a video part."""
    names = (*SELECTORS, "total_pixels")
    options = {name: None if flags[name] is None else parse_option(name, flags[name]) for name in names}
    Selection(*map(options.get, SELECTORS))
    return options


@dataclass(frozen=True)
class Settings:
    """What `generation_flags` collected."""

    system: str | None
    loading: Mapping[str, Any]
    video: Mapping[str, Any]
    options: Options

    @classmethod
    def of(cls, flags: dict[str, Any]) -> Self:
        loading, video = load_options(flags), video_options(flags)
        options = {name: value for name, value in flags.items() if name not in {"system", *loading, *video}}
        parse_options(options, Sampling())  # A bad flag should not have to wait for a download.
        return cls(flags["system"], loading, video, cast(Options, options))

    def opening(self) -> list[dict[str, Any]]:
        return [{"role": "system", "content": self.system}] if self.system else []

    def video_part(self, source: str) -> dict[str, Any]:
        """The video is opened now, so that a bad one does not wait for a model."""
        with explained(describe(source, "video")):
            file = resolve(source)
        choose(file, Selection(*map(self.video.get, SELECTORS)), FrameRate())
        return {"type": "video", "video": file, **self.video}

    def load(self, name: str | None, *, needs_vision: bool = False) -> Model:
        """The named model. Only when none is named can another stand in."""
        if needs_vision:
            if not self.loading["vision"]:
                raise InputError("--image and --video need the tower, which --no-vision leaves out")
            if name is None:
                raise InputError("an image or video needs a vision model; name one first, such as Qwen3-VL-2B")
            check_config(name, self.loading, _require_vision)
        try:
            return load(DEFAULT_MODEL if name is None else name, **self.loading)
        except HubRefusedError:
            if name is not None:
                raise
        note(f"The hub refused {DEFAULT_MODEL}; using {SECOND_CHOICE}.")
        return load(SECOND_CHOICE, **self.loading)


def _require_vision(config: Config) -> None:
    if config.vision is None:
        raise InputError("this model reads only text; for --image or --video use a vision model such as Qwen3-VL-2B")
