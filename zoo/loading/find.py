"""The first step of `load`: from the names that the user gave to files on this machine."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zoo.checkpoint.file_names import CONFIG
from zoo.checkpoint.input_files import SENTENCE_TRANSFORMERS_FILES
from zoo.checkpoint.overlay import Overlay, overlaid
from zoo.checkpoint.quantized.combine import combine
from zoo.checkpoint.readable import Readable
from zoo.checkpoint.tensors import StoredTensor, read_tensors
from zoo.errors import CheckpointError, InputError
from zoo.fields import Fields, has_tokenizer
from zoo.gguf_format.files import is_gguf
from zoo.hub.locate import Source, folder_of, input_folder_of, locate, open_gguf
from zoo.loading import adapters
from zoo.loading.options import LoadOptions, read_config
from zoo.loading.plan import approve
from zoo.models.config import Config
from zoo.models.config.quantization import quantization_settings
from zoo.peft_format.config import PeftConfig

if TYPE_CHECKING:
    from zoo.gguf_format.checkpoint import GgufCheckpoint


@dataclass(frozen=True)
class Found:
    base: Source  # the name of the model, also if the source was an adapter
    revision: str | None
    path: Path  # the checkpoint's folder, or its one file
    gguf: "GgufCheckpoint | None"
    config: Config
    has_foreign_config: bool  # whether that was given, and is not the checkpoint's own
    config_folder: Path | None  # of a config that was given
    peft: PeftConfig | None
    adapter_tensors: list[StoredTensor]

    def tensors(self) -> Sequence[Readable]:
        if self.gguf:
            return self.gguf.tensors()
        settings = quantization_settings(self.config._fields)
        if self.has_foreign_config and not settings.values:  # How the weights are stored is still the checkpoint's say.
            with contextlib.suppress(CheckpointError):
                settings = quantization_settings(Fields.read(folder_of(self.path) / CONFIG, optional=True))
        return combine(read_tensors(self.path), settings)

    @contextlib.contextmanager
    def input_files(self, has_new_head: bool = False) -> Iterator[Overlay]:
        """The tokenizer and its like: the checkpoint's or else those beside the config, under any of the adapter's.

        With a new head, the checkpoint's sentence-transformers files describe another model, and are left out.
        """
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(self.gguf.input_folder()) if self.gguf else folder_of(self.path)
            if self.config_folder and not has_tokenizer(folder):
                folder = stack.enter_context(input_folder_of(self.config_folder))
            left_out = SENTENCE_TRANSFORMERS_FILES if has_new_head else ()
            yield stack.enter_context(overlaid(folder, self.peft.folder if self.peft else None, left_out))


def find(
    source: Source, revision: str | None, adapter: Source | None, config: Any, mmproj: Any, options: LoadOptions
) -> Found:
    given, config_folder = (None, None) if config is None else read_config(config)
    if given:
        approve(given, options)
    base, revision, peft = adapters.find_base(source, revision, adapter)
    if peft and options.mesh is not None:
        raise InputError("mesh cannot be combined with an adapter; merge and save it first")
    adapter_tensors = peft.tensors() if peft else []
    check = None if given else functools.partial(approve, options=options)
    with adapters.naming_the_base(source, base):
        path = locate(base, revision, check, vision=options.vision and mmproj is None)
    if mmproj is not None and not is_gguf(path):
        raise InputError(f"mmproj goes with a GGUF model, and {path} is not a GGUF file")
    gguf = open_gguf(path, vision=options.vision, mmproj=mmproj) if is_gguf(path) else None
    chosen = given or (gguf.config() if gguf else Config.read(folder_of(path)))
    return Found(base, revision, path, gguf, chosen, given is not None, config_folder, peft, adapter_tensors)
