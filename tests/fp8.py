"""FP8 checkpoints in the published layouts, each with the plain checkpoint that holds the same values."""

import re

import torch

from tests import tiny

SETTINGS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
WIDE = {"hidden_size": 144, "intermediate_size": 260}  # Several blocks each way, the last of them partial.
EXPERTS = {"num_experts": 3, "moe_intermediate_size": 128}
_NARROWED = re.compile(r"(?<!visual).*layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)(\.weight)?$")


def encode(weight):
    """Codes, scales that differ widely from block to block, and the values that they stand for."""
    blocks = [-(-size // 128) for size in weight.shape[-2:]]
    scales = weight.abs().max() / 448 * (1 + 7 * torch.rand(*weight.shape[:-2], *blocks))
    scales = scales.bfloat16().float()
    each = scales.repeat_interleave(128, -1).repeat_interleave(128, -2)[..., : weight.shape[-2], : weight.shape[-1]]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * each


def write(family, folder, layout=None, scale_dtype=torch.float32):
    """Returns the FP8 copy and the dequantised one. `layout` is that of the FP8 copy's experts."""
    config = tiny.CONFIGS[family]
    changes = WIDE | (EXPERTS if "moe" in family else {})
    if "text_config" in config:
        vision = config["vision_config"] | {"out_hidden_size": WIDE["hidden_size"]}
        changes = {"text_config": config["text_config"] | changes, "vision_config": vision}
    source = tiny.write(family, folder / "source", **changes)
    narrow, plain = tiny.Copy(source, folder / "fp8"), tiny.Copy(source, folder / "plain")
    original = tiny.experts_as(plain.tensors(), layout, WIDE["hidden_size"]) if layout else plain.tensors()
    coded, decoded = dict(original), dict(original)
    for name in filter(_NARROWED.match, original):
        coded[name], scales, decoded[name] = encode(original[name])
        coded[f"{name}_scale_inv"] = scales.to(scale_dtype)
    return narrow.store(coded).edit(quantization_config=SETTINGS), plain.store(decoded)
