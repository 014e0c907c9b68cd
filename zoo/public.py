"""The names of `zoo` that need PyTorch. The package imports this when one of them is first used."""

from zoo.extraction.stored import StoredFeatures, read_features
from zoo.generation.reply import Piece, Reply, ToolCall
from zoo.inputs.processor import Processor
from zoo.loading.fresh import from_config
from zoo.loading.stored import load
from zoo.model import Model
from zoo.models.cache import Cache
from zoo.tasks.forward import Output

__all__ = [
    "Cache",
    "Model",
    "Output",
    "Piece",
    "Processor",
    "Reply",
    "StoredFeatures",
    "ToolCall",
    "from_config",
    "load",
    "read_features",
]
