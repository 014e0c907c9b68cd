"""Qwen3, Qwen3-VL and Qwen3.5 as plain PyTorch modules on their own kernels.

    model = zoo.load("Qwen3-VL-4B")
    print(model.generate("What is this?", images=["cat.jpg"]).text)

What this file, `zoo.models`, `zoo.kernels`, `zoo.harness` and `zoo.integrations.transformers` export is public.
Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING

from zoo.errors import (
    CacheFullError,
    CheckpointError,
    HubRefusedError,
    HubUnreachableError,
    InputError,
    KernelError,
    MemoryBudgetError,
    ModelNotFoundError,
    NumericalError,
    StorageError,
    UnsupportedError,
    ZooError,
)

if TYPE_CHECKING:
    from zoo import integrations, kernels, models
    from zoo.public import (
        Cache,
        Model,
        Output,
        Piece,
        Processor,
        Reply,
        StoredFeatures,
        ToolCall,
        from_config,
        load,
        read_features,
    )

__version__ = "0.1.0"

__all__ = [
    "Cache",
    "CacheFullError",
    "CheckpointError",
    "HubRefusedError",
    "HubUnreachableError",
    "InputError",
    "KernelError",
    "MemoryBudgetError",
    "Model",
    "ModelNotFoundError",
    "NumericalError",
    "Output",
    "Piece",
    "Processor",
    "Reply",
    "StorageError",
    "StoredFeatures",
    "ToolCall",
    "UnsupportedError",
    "ZooError",
    "from_config",
    "integrations",
    "kernels",
    "load",
    "models",
    "read_features",
]


if not TYPE_CHECKING:  # A type checker would take this to mean that the package has every name.

    def __getattr__(name: str) -> object:
        """PyTorch takes seconds to import, which `zoo --help` should not have to wait for."""
        if name not in __all__:
            raise AttributeError(f"module 'zoo' has no attribute {name!r}")
        if name in ("integrations", "kernels", "models"):
            return importlib.import_module(f"zoo.{name}")
        globals()[name] = getattr(importlib.import_module("zoo.public"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
