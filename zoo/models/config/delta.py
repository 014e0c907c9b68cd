"""The sizes of the blocks that use the gated delta rule."""

from dataclasses import dataclass

from zoo.errors import UnsupportedError
from zoo.fields import Fields


@dataclass(frozen=True)
class DeltaConfig:
    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_dim: int
    layers: frozenset[int]  # the blocks that use the delta rule; the others attend

    @property
    def conv_channels(self) -> int:
        return 2 * self.num_key_heads * self.key_head_dim + self.num_value_heads * self.value_head_dim


def read_delta(text: Fields, depth: int, full: str) -> DeltaConfig:
    linear = "linear_attention"
    interval = text.integer("full_attention_interval", 4)
    kinds = text.values.get("layer_types") or [linear if (index + 1) % interval else full for index in range(depth)]
    known = linear, full, "full_attention"
    if not isinstance(kinds, (list, tuple)) or len(kinds) != depth or any(kind not in known for kind in kinds):
        text.refuse("layer_types", f'"{linear}" or "{full}" for each of the {depth} layers')
    if not text.flag("attn_output_gate", True):
        raise UnsupportedError(f"{text.where} turns off the gate on attention, which every Qwen3.5 model has")
    delta = DeltaConfig(
        num_key_heads=text.integer("linear_num_key_heads"),
        num_value_heads=text.integer("linear_num_value_heads"),
        key_head_dim=text.integer("linear_key_head_dim"),
        value_head_dim=text.integer("linear_value_head_dim"),
        conv_kernel_dim=text.integer("linear_conv_kernel_dim", 4, least=2),
        layers=frozenset(index for index, kind in enumerate(kinds) if kind == linear),
    )
    if delta.num_value_heads % delta.num_key_heads:
        text.refuse("linear_num_key_heads", f"a divisor of the {delta.num_value_heads} value heads")
    return delta
