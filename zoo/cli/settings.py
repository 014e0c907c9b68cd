"""From the values of the shared flags to options, and to the model that they name."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

from zoo.choices import DEFAULT_MODEL, FALLBACK_MODEL
from zoo.cli.console import note
from zoo.errors import HubRefusedError, InputError
from zoo.extraction.manifest import parse_option
from zoo.gguf_format.files import is_gguf
from zoo.hub.locate import locate, open_gguf
from zoo.inputs.frames import choose
from zoo.inputs.selection import SELECTORS, FrameRate, Selection
from zoo.inputs.sources import describe, explained, resolve
from zoo.loading.adapters import find_base
from zoo.loading.load import load
from zoo.loading.options import read_config
from zoo.model import Model
from zoo.models.config import Config
from zoo.sampling.options import Options, parse_options
from zoo.sampling.settings import SamplingParams


def load_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags that are keywords of `load`."""
    return {name: flags[name] for name in inspect.signature(load).parameters if name in flags}


def sampling_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags that are options of `generate`. They are checked now, so as not to wait for a download."""
    # A repeatable flag that is left out must be None, or it would turn the checkpoint's own stop strings off.
    options = {name: None if flags[name] == () else flags[name] for name in Options.__annotations__ if name in flags}
    parse_options(options, SamplingParams())
    return options


def served_name(source: str) -> str:
    return Path(source).resolve().name if Path(source).exists() else source


def check_config(name: str, loading: Mapping[str, Any], approve: Callable[[Config], object]) -> Path:
    """Passes the config to `approve` before any weights are downloaded, and returns the checkpoint's path."""
    base, revision, _ = find_base(name, loading["revision"], loading["adapter"])
    if loading["config"] is not None:
        approve(read_config(loading["config"])[0])
    vision, mmproj = loading["vision"], loading["mmproj"]
    path = locate(base, revision, approve if loading["config"] is None else None, vision=vision and mmproj is None)
    if loading["config"] is None and is_gguf(path):
        approve(open_gguf(path, vision=vision, mmproj=mmproj).config())
    return path


def video_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the checked values of `video_flags`, as the keys of a video part."""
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
        loading = load_options(flags)
        video = video_options(flags)
        return cls(flags["system"], loading, video, cast(Options, sampling_options(flags)))

    def system_messages(self) -> list[dict[str, Any]]:
        return [{"role": "system", "content": self.system}] if self.system else []

    def video_part(self, source: str) -> dict[str, Any]:
        """Returns a content part for the video, which is opened now so that a bad one fails before a model loads."""
        with explained(describe(source, "video")):
            file = resolve(source)
        choose(file, Selection(*map(self.video.get, SELECTORS)), FrameRate())
        return {"type": "video", "video": file, **self.video}

    def load(self, name: str | None, *, needs_vision: bool = False) -> Model:
        """Loads the named model. With no name, loads the default, or the fallback if the hub refuses that."""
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
        note(f"The hub refused {DEFAULT_MODEL}; using {FALLBACK_MODEL}.")
        return load(FALLBACK_MODEL, **self.loading)


def _require_vision(config: Config) -> None:
    if config.vision is None:
        raise InputError(
            "this model reads only text; for --image or --video use a vision model such as Qwen3-VL-2B, "
            "or give a GGUF model its --mmproj"
        )
