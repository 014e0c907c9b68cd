"""Qwen3, Qwen3-VL and Qwen3.5 as plain PyTorch modules on their own kernels.

    model = zoo.load("Qwen3-VL-4B")
    print(model.generate("What is this?", images=["cat.jpg"]).text)

What this file, `zoo.models`, `zoo.kernels` and `zoo.harness` export is public. Everything else is private.
"""

from zoo import kernels, models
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
from zoo.extraction.stored import StoredFeatures, read_features
from zoo.generation.reply import Piece, Reply, ToolCall
from zoo.inputs.processor import Processor
from zoo.loading.fresh import from_config
from zoo.loading.stored import load
from zoo.model import Model
from zoo.models.cache import Cache
from zoo.tasks.forward import Output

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
    "kernels",
    "load",
    "models",
    "read_features",
]
