"""The families as plain modules over packed tokens, with the published tensor names in their `state_dict`."""

from zoo.models.batch import Batch, VisualTokens
from zoo.models.config import Config
from zoo.models.families.llama import Llama
from zoo.models.families.qwen3 import Qwen3
from zoo.models.families.qwen3_5 import Qwen3_5
from zoo.models.families.qwen3_vl import Qwen3VL

__all__ = ["Batch", "Config", "Llama", "Qwen3", "Qwen3VL", "Qwen3_5", "VisualTokens"]
