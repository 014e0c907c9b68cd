"""Which class runs which `model_type`."""

from zoo.models.families.llama import Llama
from zoo.models.families.qwen3 import Qwen3
from zoo.models.families.qwen3_5 import Qwen3_5
from zoo.models.families.qwen3_vl import Qwen3VL
from zoo.models.layers.decoder import Network

FAMILIES: dict[str, type[Network]] = {
    "llama": Llama,
    **dict.fromkeys(["qwen3", "qwen3_moe"], Qwen3),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], Qwen3VL),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"], Qwen3_5),
}
