"""Which class runs which `model_type`."""

from zoo.models.layers.decoder import Network
from zoo.models.llama import Llama
from zoo.models.qwen3 import Qwen3
from zoo.models.qwen3_vl import Qwen3VL

FAMILIES: dict[str, type[Network]] = {"llama": Llama, "qwen3": Qwen3, "qwen3_vl": Qwen3VL}
