"""The flags that several commands share, and the model that they name."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import click

from zoo.checkpoint.locate import locate
from zoo.cli.console import note
from zoo.errors import HubRefusedError, InputError
from zoo.generation.options import Options, Sampling, parse_options
from zoo.kernels.op import BACKENDS
from zoo.loading import load
from zoo.model import Model
from zoo.models.config import Config

DEFAULT_MODEL, SECOND_CHOICE = "Qwen3-0.6B", "SmolLM2-135M"

Command = TypeVar("Command", bound=Callable[..., Any])

device_flag = click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
kernels_flag = click.option("--kernels", type=click.Choice(BACKENDS), default="auto", show_default=True)
dtype_flag = click.option("--dtype", help="float32, float16 or bfloat16, for weights and activations.")

_FLAGS = [
    click.option("--system", help="A system message."),
    click.option("--thinking/--no-thinking", default=None, help="Think before answering.  [default: the model's]"),
    click.option("--max-tokens", type=int, help=f"The most tokens to generate.  [default: {Sampling.max_tokens}]"),
    click.option("--temperature", type=float, help="0 is greedy.  [default for all sampling flags: the model's]"),
    click.option("--top-k", type=int, help="Sample among this many tokens; 0 for all."),
    click.option("--top-p", type=float, help="Sample among the tokens that make up this probability."),
    click.option("--min-p", type=float, help="Drop tokens less likely than this share of the likeliest."),
    click.option("--presence-penalty", type=float, help="Subtracted from the logits of tokens already generated."),
    click.option("--repetition-penalty", type=float, help="Divides the logits of tokens already seen."),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
    click.option("--stop", multiple=True, help="End the answer before this text. Repeatable."),
    click.option("--ignore-eos", is_flag=True, help="Go on past the end of the turn."),
    click.option("--max-pixels", type=int, help="Scale images down to this many pixels; 1024 make a token."),
    click.option("--vision/--no-vision", default=True, help="Load the vision tower."),
    device_flag,
    dtype_flag,
    kernels_flag,
    click.option("--cache-memory", help="The limit for keys and values, such as 4GB."),
    click.option("--cache-dtype", help="The dtype of keys and values."),
    click.option("--revision", help="A branch, tag or commit on the hub."),
]


def generation_flags(command: Command) -> Command:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


@dataclass(frozen=True)
class Settings:
    """What `generation_flags` collected."""

    system: str | None
    max_pixels: int | None
    device: str | None
    dtype: str | None
    kernels: str
    vision: bool
    cache_memory: str | None
    cache_dtype: str | None
    revision: str | None
    options: Options

    @classmethod
    def of(cls, flags: dict[str, Any]) -> Self:
        own = {field.name: flags[field.name] for field in dataclasses.fields(cls) if field.name in flags}
        options = {name: value for name, value in flags.items() if name not in own}
        parse_options(options, Sampling())  # A bad flag should not have to wait for a download.
        return cls(**own, options=cast(Options, options))

    def opening(self) -> list[dict[str, Any]]:
        return [{"role": "system", "content": self.system}] if self.system else []

    def load(self, name: str | None, *, needs_vision: bool = False) -> Model:
        """The named model. Only when none is named can another stand in."""
        if needs_vision:
            if not self.vision:
                raise InputError("--image needs the tower, which --no-vision leaves out")
            if name is None:
                raise InputError("--image needs a vision model; name one first, such as Qwen3-VL-2B")
            locate(name, self.revision, _require_vision)
        try:
            return self._load(DEFAULT_MODEL if name is None else name)
        except HubRefusedError:
            if name is not None:
                raise
        note(f"The hub refused {DEFAULT_MODEL}; using {SECOND_CHOICE}.")
        return self._load(SECOND_CHOICE)

    def _load(self, name: str) -> Model:
        return load(
            name, device=self.device, dtype=self.dtype, kernels=self.kernels, vision=self.vision,
            max_pixels=self.max_pixels,
            cache_memory=self.cache_memory, cache_dtype=self.cache_dtype, revision=self.revision,
        )  # fmt: skip


def _require_vision(config: Config) -> None:
    if config.vision is None:
        raise InputError("this model reads only text; for --image use a vision model such as Qwen3-VL-2B")
