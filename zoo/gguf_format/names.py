"""Undoing llama.cpp's converter: its names for tensors, the ones that it joins, and the ones that it changes.

- It interleaves the two halves of each of Llama's query and key heads.
- For Qwen3.5 it adds 1 to the zero-centred norms, stores -exp(A_log), and drops the convolution's middle axis. It sorts
  the value heads so that head j reads key head j mod K, where the checkpoint has j div (V / K). The MTP head is one
  more block.
- It cuts the tower's patch projection into one for each frame, and numbers deepstack's mergers by their blocks.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from zoo.checkpoint.readable import DerivedTensor
from zoo.errors import CheckpointError, UnsupportedError
from zoo.gguf_format.header import Entry
from zoo.gguf_format.tensors import View
from zoo.models.config import Config, DeltaConfig

_OUTSIDE_BLOCKS = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
_PROJECTIONS = ("gate", "up", "down")
_IN_A_BLOCK = {
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj", "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
    "ffn_gate_inp": "mlp.gate", "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PROJECTIONS},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _PROJECTIONS},
}  # fmt: skip
_EXPERTS = {f"ffn_{part}_exps": f"{part}_proj" for part in _PROJECTIONS}
_DELTA_RULE = {
    "attn_qkv": "in_proj_qkv.weight", "attn_gate": "in_proj_z.weight", "ssm_beta": "in_proj_b.weight",
    "ssm_alpha": "in_proj_a.weight", "ssm_conv1d": "conv1d.weight", "ssm_a": "A_log", "ssm_dt": "dt_bias",
    "ssm_norm": "norm.weight", "ssm_out": "out_proj.weight",
}  # fmt: skip
_DRAFT_HEAD = {
    "nextn.eh_proj": "fc", "nextn.enorm": "pre_fc_norm_embedding", "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}  # fmt: skip
_TOWER = {
    "v.patch_embd": "patch_embed.proj", "v.position_embd": "pos_embed", "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2",
}  # fmt: skip
_IN_THE_TOWER = {
    "blk": {
        "ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj",
        "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2",
    },
    "deepstack": {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"},
}  # fmt: skip
_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(.*?)(\.weight|\.bias|)", re.DOTALL)


def _unknown(entry: Entry) -> UnsupportedError:
    return UnsupportedError(f"{entry.file.path} has the tensor {entry.name}, for which zoo knows no place")


def _as_weight(view: View, name: str) -> DerivedTensor:
    return view.weight(name) if len(view.shape) > 1 else view.small(name)


def decoder_tensors(entries: Mapping[str, Entry], config: Config) -> Iterator[DerivedTensor]:
    """Yields the tensors under their names in a checkpoint, without `model.` and `language_model.`."""
    for entry in entries.values():
        layer, _, last = entry.name.rpartition(".")
        if last in ("scale", "input_scale") and f"{layer}.weight" in entries:  # They belong to NVFP4.
            continue
        block, kind, ending = _NAME.fullmatch(entry.name).groups()  # type: ignore[union-attr]
        view = View.of(entry, entries.get(f"{layer}.scale") if last == "weight" else None)
        if block is None and kind in _OUTSIDE_BLOCKS:
            yield _plain(view, _OUTSIDE_BLOCKS[kind] + ending, config)
        elif block is None:
            raise _unknown(entry)
        else:
            for part, rows in _separated(view, kind, int(block), config):
                yield from _of_a_block(rows, part, ending, int(block), config)


def _separated(view: View, kind: str, index: int, config: Config) -> list[tuple[str, View]]:
    """A tensor that holds several weights, as those."""
    delta = config.delta if config.delta and index in config.delta.layers else None
    keys = config.num_key_value_heads * config.head_dim
    queries = config.num_attention_heads * config.head_dim * (2 if config.delta else 1)
    lengths: dict[str, int] = {}
    if kind == "attn_qkv" and not delta:
        lengths = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    elif kind == "attn_qkv_gate" and delta:
        lengths = {"attn_qkv": delta.conv_channels, "attn_gate": delta.num_value_heads * delta.value_head_dim}
    elif kind == "ssm_beta_alpha" and delta:
        lengths = dict.fromkeys(("ssm_beta", "ssm_alpha"), delta.num_value_heads)
    elif kind == "ffn_gate_up_exps" and config.moe:
        lengths = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), config.moe.moe_intermediate_size)
    return list(zip(lengths, view.split(list(lengths.values())), strict=True)) if lengths else [(kind, view)]


def _of_a_block(view: View, kind: str, ending: str, index: int, config: Config) -> Iterator[DerivedTensor]:
    drafts = index - config.num_hidden_layers
    is_draft_head = drafts >= 0 and config.delta is not None
    prefix = f"mtp.layers.{drafts}." if is_draft_head else f"layers.{index}."
    if kind in _DELTA_RULE and config.delta and index in config.delta.layers:
        yield _of_the_delta_rule(view, kind, f"{prefix}linear_attn.{_DELTA_RULE[kind]}", config.delta)
    elif kind in _DRAFT_HEAD and is_draft_head:
        yield _plain(view, f"mtp.{_DRAFT_HEAD[kind]}{ending}", config)
    elif kind in _EXPERTS and config.moe and ending == ".weight":
        view.require(config.moe.num_experts, None, None)
        if not is_draft_head:
            yield view.weight(f"{prefix}mlp.experts.{_EXPERTS[kind]}")
        for expert in range(config.moe.num_experts * is_draft_head):  # One by one, as they are published.
            yield replace(view, expert=expert).weight(f"{prefix}mlp.experts.{expert}.{_EXPERTS[kind]}.weight")
    elif kind == "ffn_gate_inp_shexp":
        yield view.small(prefix + _IN_A_BLOCK[kind] + ending, lambda values: values.view(1, -1))
    elif kind in _IN_A_BLOCK:
        if config.model_type == "llama" and kind in ("attn_q", "attn_k"):
            heads = config.num_attention_heads if kind == "attn_q" else config.num_key_value_heads
            view.require(heads * config.head_dim)
            view = view.reorder(torch.arange(view.shape[0]).view(heads, -1, 2).mT.flatten())
        yield _plain(view, prefix + _IN_A_BLOCK[kind] + ending, config)
    else:
        raise _unknown(view.entry)


def _plain(view: View, name: str, config: Config) -> DerivedTensor:
    if config.delta and "norm" in name:
        return view.small(name, lambda values: values.float() - 1)
    return _as_weight(view, name)


def _of_the_delta_rule(view: View, kind: str, name: str, delta: DeltaConfig) -> DerivedTensor:
    heads, values = delta.num_value_heads, delta.num_value_heads * delta.value_head_dim

    def stored_places(width: int) -> Tensor:
        """Where the file has each of the checkpoint's rows, if a value head has `width` of them."""
        return torch.arange(heads * width).view(-1, delta.num_key_heads, width).transpose(0, 1).flatten()

    if kind in ("attn_qkv", "ssm_conv1d"):
        view.require(delta.conv_channels, None)
        before = delta.conv_channels - values
        view = view.reorder(torch.cat([torch.arange(before), before + stored_places(delta.value_head_dim)]))
    elif kind == "ssm_out":
        view.require(None, values)
        is_in_order = delta.num_key_heads in (1, heads)
        view = view if is_in_order else replace(view, columns=stored_places(delta.value_head_dim).argsort())
    elif kind != "ssm_norm":
        width = delta.value_head_dim if kind == "attn_gate" else 1
        view.require(heads * width)
        view = view.reorder(stored_places(width))
    if kind == "ssm_a":
        return view.small(name, lambda decays: decays.double().neg().log().float())
    return view.small(name, lambda taps: taps[:, None]) if kind == "ssm_conv1d" else _as_weight(view, name)


def tower_tensors(entries: Mapping[str, Entry], deepstack_blocks: list[int]) -> Iterator[DerivedTensor]:
    for entry in entries.values():
        layer, _, ending = entry.name.rpartition(".")
        view, inner = View.of(entry), re.fullmatch(r"v\.(blk|deepstack)\.(\d{1,4})\.(\w+)", layer)
        if entry.name == "v.patch_embd.weight":
            yield _patch_projection(view, entries.get(f"{entry.name}.1"))
        elif layer == "v.position_embd":
            yield view.small(f"visual.{_TOWER[layer]}.{ending}")
        elif layer in _TOWER:
            yield _as_weight(view, f"visual.{_TOWER[layer]}.{ending}")
        elif inner and inner[3] in _IN_THE_TOWER[inner[1]] and (inner[1] == "blk" or int(inner[2]) in deepstack_blocks):
            is_merger = inner[1] == "deepstack"
            module = (
                f"deepstack_merger_list.{deepstack_blocks.index(int(inner[2]))}" if is_merger else f"blocks.{inner[2]}"
            )
            yield _as_weight(view, f"visual.{module}.{_IN_THE_TOWER[inner[1]][inner[3]]}.{ending}")
        elif entry.name != "v.patch_embd.weight.1":
            raise _unknown(entry)


def _patch_projection(first: View, second: Entry | None) -> DerivedTensor:
    if second is None or second.shape != first.shape or len(second.shape) != 4:
        raise CheckpointError(f"{first.entry.file.path} lacks a v.patch_embd.weight.1 like its v.patch_embd.weight")
    later = View.of(second).small(second.name).map()
    assert isinstance(later, Tensor)
    return first.small("visual.patch_embed.proj.weight", lambda frame: torch.stack([frame, later.to(frame.dtype)], 2))
