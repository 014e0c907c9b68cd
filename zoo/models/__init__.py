"""The families as plain modules over packed tokens, and the parts that a new family is built from.

A network's `state_dict` has the published tensor names. docs/adding-a-model.md shows how to write and register one.
"""

from zoo.models.batch import Batch, VisualTokens
from zoo.models.config import Config
from zoo.models.config.family import Family, register
from zoo.models.families.llama import Llama
from zoo.models.families.qwen2 import Qwen2
from zoo.models.families.qwen3 import Qwen3
from zoo.models.families.qwen3_5 import Qwen3_5
from zoo.models.families.qwen3_next import Qwen3Next
from zoo.models.families.qwen3_vl import Qwen3VL
from zoo.models.families.qwen4 import Qwen4
from zoo.models.layers.attention import AttentionBranch
from zoo.models.layers.branch import Branch, add_residual
from zoo.models.layers.decoder import Decoder
from zoo.models.layers.feed_forward import add_feed_forward, feed_forward
from zoo.models.layers.linear import Linear, project
from zoo.models.layers.norms import RMSNorm
from zoo.models.layers.split import Split
from zoo.models.layers.state import PagedState, SlotState
from zoo.models.layers.weights import Role, WeightOwner
from zoo.models.network import Network

__all__ = [
    "AttentionBranch",
    "Batch",
    "Branch",
    "Config",
    "Decoder",
    "Family",
    "Linear",
    "Llama",
    "Network",
    "PagedState",
    "Qwen2",
    "Qwen3",
    "Qwen3Next",
    "Qwen3VL",
    "Qwen3_5",
    "Qwen4",
    "RMSNorm",
    "Role",
    "SlotState",
    "Split",
    "VisualTokens",
    "WeightOwner",
    "add_feed_forward",
    "add_residual",
    "feed_forward",
    "project",
    "register",
]
