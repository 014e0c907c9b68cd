"""Quantised checkpoints whose tensors the formats' own libraries pack and decode.

compressed-tensors is among the tests' requirements. The others need much that zoo does not, so `write_with_other_tools`
installs them apart, and runs this file as a module.
"""

import functools
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from tests import tiny
from tests.environments import UV, run

DECODED = "decoded.safetensors"  # beside each checkpoint's folder: the weights as the tool decodes them
_OTHER_TOOLS = (
    "autoawq==0.2.9 gptqmodel==7.7.0 nvidia-modelopt==0.49.0 antlr4-python3-runtime==4.9.3 defuser device-smi logbar "
    "nvidia-ml-py omegaconf pulp pypcre tokenicer"
)
# The first block's keys stay unquantised, as some layers of published checkpoints do.
_QUANTIZED = re.compile(r"(?!.*visual|.*layers\.0\.self_attn\.k).*layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)\.weight")


def write(source, folder, pack, settings):
    """`pack(weight)` gives a layer's tensors by the last part of their names, and the weight that they decode to."""
    checkpoint = tiny.Copy(source, folder / "model")
    tensors, decoded = tiny.experts_as(checkpoint.tensors(), "separate", 256), {}
    torch.manual_seed(0)
    for name in sorted(filter(_QUANTIZED.fullmatch, tensors)):
        parts, decoded[name] = pack(tensors.pop(name))
        tensors |= {f"{name.removesuffix('weight')}{key}": part.contiguous().clone() for key, part in parts.items()}
    save_file({name: weight.contiguous() for name, weight in decoded.items()}, folder / DECODED)
    return checkpoint.store(tensors).edit(quantization_config=settings).folder


def compressed_tensors_schemes():
    from compressed_tensors.quantization import preset_name_to_scheme

    def scheme(preset, layout, **changes):
        found = preset_name_to_scheme(preset, ["Linear"])
        found.weights, found.format = found.weights.model_copy(update=changes), layout
        return found

    return {
        "W4A16": scheme("W4A16", "pack-quantized"),
        "W4A16, groups of 32": scheme("W4A16", "pack-quantized", group_size=32),
        "W4A16 with zeros": scheme("W4A16_ASYM", "pack-quantized", group_size=64),
        "W8A16": scheme("W8A16", "pack-quantized", strategy="channel", group_size=None),
        "W8A8": scheme("W8A8", "int-quantized"),
        "FP8 by channel": scheme("FP8_DYNAMIC", "float-quantized"),
        "FP8 by tensor": scheme("FP8", "float-quantized"),
        "FP8 by block": scheme("FP8_BLOCK", "float-quantized"),
        "NVFP4": scheme("NVFP4", "nvfp4-pack-quantized"),
    }


def write_compressed_tensors(source, folder, name):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = compressed_tensors_schemes()[name]
    compressor, how = BaseCompressor.get_value_from_registry(scheme.format), scheme.weights

    def pack(weight):
        weight, (rows, depth) = weight.bfloat16(), weight.shape
        block = {"tensor": (rows, depth), "channel": (1, depth), "block": (128, 128)}.get(
            how.strategy, (1, how.group_size)
        )
        blocks = weight.view(rows // block[0], block[0], -1, block[1])
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        low, high = (low[0], high[0]) if how.strategy == "tensor" else (low, high)
        state = {"weight": weight}
        if name == "NVFP4":
            state |= {
                "weight_global_scale": generate_gparam(weight.min(), weight.max()),
                "input_global_scale": torch.ones(1),
            }
        scale, zero = calculate_qparams(low, high, how, global_scale=state.get("weight_global_scale"))
        parts = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        return parts, compressor.decompress(parts, scheme)["weight"]

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=scheme.format, quantization_status="compressed"
    )
    return write(source, folder, pack, config.model_dump(mode="json"))


def _grid(weight, bits, groups):
    """Scales and zeros [out, groups] for these groups of columns. One zero is 0, the trap of GPTQ's first version."""
    by_group = weight[:, groups.argsort(stable=True)].view(len(weight), int(groups.max()) + 1, -1)
    low, high, top = by_group.amin(2), by_group.amax(2), 2**bits - 1
    scales = ((high - low) / top).half().float()
    zeros = (-low / scales).round().clamp(0, top)
    zeros[3, 0] = 0
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


def _pack_awq(weight):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, scales, zeros = _grid(weight, 4, torch.arange(weight.shape[1]) // 128)
    packed = WQLinear_GEMM.from_linear(layer, 4, 128, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 128).T


def _pack_gptq(weight, bits, group_size, desc_act, checkpoint_format):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    rows, depth = weight.shape
    groups = (torch.randperm(depth) if desc_act else torch.arange(depth)) // (group_size if group_size > 0 else depth)
    layer, scales, zeros = _grid(weight, bits, groups)
    packed = TorchLinear(bits, group_size, False, desc_act, depth, rows)
    packed.pack_original(layer, scales, zeros, groups.int())
    parts = {name: getattr(packed, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
    packed.optimize = lambda *arguments, **options: None  # That would compile it.
    packed.post_init()
    decoded = packed.dequantize_weight().T.clone()
    if checkpoint_format == "gptq":
        with torch.inference_mode():
            convert_gptq_v2_to_v1_format_module(packed, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    return parts | {"qzeros": packed.qzeros}, decoded


def _pack_model_opt(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, factor = NVFP4QTensor.quantize(weight, 16)
    decoded = packed.dequantize(torch.float32, scale=scales, double_scale=factor, block_sizes={-1: 16})
    return {
        "weight": packed._quantized_data,
        "weight_scale": scales,
        "weight_scale_2": factor,
        "input_scale": torch.ones(()),
    }, decoded


def _gptq(bits, group_size, desc_act, checkpoint_format):
    settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "checkpoint_format": checkpoint_format}
    return functools.partial(_pack_gptq, **settings), {"quant_method": "gptq", "sym": False, **settings}


OTHER_SCHEMES = {
    "AWQ": (_pack_awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}),
    "GPTQ": _gptq(4, 128, False, "gptq"),
    "GPTQ v2": _gptq(4, 32, False, "gptq_v2"),
    "GPTQ with act-order": _gptq(4, 64, True, "gptq"),
    "GPTQ, 8 bits by row": _gptq(8, -1, False, "gptq"),
    "ModelOpt": (_pack_model_opt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


def write_with_other_tools(source, folder):
    """Each scheme's checkpoint is then in `folder / name / "model"`."""
    run(
        UV,
        "pip",
        "install",
        "--python",
        sys.executable,
        "--no-deps",
        "--target",
        folder / "tools",
        *_OTHER_TOOLS.split(),
    )
    root = Path(__file__).parents[2]
    run(
        sys.executable,
        "-m",
        __name__,
        source,
        folder,
        cwd=folder,
        PYTHONPATH=f"{root}:{folder / 'tools'}",
        OMP_NUM_THREADS="1",
    )


if __name__ == "__main__":
    if not hasattr(torch.jit, "script"):  # ModelOpt decorates a function with it.
        torch.jit.script = lambda function: function
    for scheme_name, scheme in OTHER_SCHEMES.items():
        write(Path(sys.argv[1]), Path(sys.argv[2], scheme_name), *scheme)
