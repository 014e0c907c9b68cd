"""transformers' model of a checkpoint, which the tests and the benchmarks compare zoo with."""

from pathlib import Path
from typing import Any

import torch

import zoo


def load_transformers(folder: Path, dtype: torch.dtype, **options: Any) -> Any:
    """The model in evaluation mode. `options` go to `from_pretrained`."""
    import transformers

    has_vision = zoo.models.Config.read(folder).vision
    auto_class = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=dtype, **options).eval()
