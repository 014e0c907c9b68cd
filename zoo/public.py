"""The names of `zoo` that need PyTorch. The package imports this when one of them is first used."""

from zoo.cache.handle import Cache
from zoo.extraction.stored import StoredFeatures, read_features
from zoo.inputs.processor import Processor
from zoo.loading.from_config import from_config
from zoo.loading.load import load
from zoo.model import Model
from zoo.replies.reply import Piece, Reply, ToolCall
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
