"""A config's `quantization_config`. What it shows that zoo cannot read is refused before any weight is downloaded."""

from collections.abc import Callable

from zoo.errors import UnsupportedError
from zoo.fields import Fields
from zoo.kernels.format import FORMATS

OWN_METHOD, OWN_VERSION = "zoo", 1
_BITS = (4, 8)


def quantization_settings(top: Fields) -> Fields:
    """The section, from either level of the config. It is empty if the weights are not quantised."""
    for level in (top, top.section("text_config")):
        for key in ("quantization_config", "quantization"):
            if key in level:
                return level.section(key)
    return Fields({}, top.where)


def stored_method(top: Fields) -> str | None:
    """The method that the config says its weights are quantised with, in lower case."""
    settings = quantization_settings(top)
    if not settings.values:
        return None
    method = settings.text("quant_method", "modelopt" if "quant_algo" in settings else "an unnamed method")
    format = FORMATS.get(method.lower())
    if format and format.scales_suffix:
        objection = format.objection and format.objection(settings)
    elif method.lower() in _OBJECTIONS:
        objection = _OBJECTIONS[method.lower()](settings)
    else:
        objection = f"is quantised with {method}, which zoo does not read"
    if objection:
        raise UnsupportedError(
            f"{top.where} {objection}; use a GGUF, AWQ, GPTQ, compressed-tensors or FP8 checkpoint of 4 or 8 bits, "
            'or the unquantised one with quantize="int4" or "int8"'
        )
    return method.lower()


def _own(settings: Fields) -> str | None:
    if (version := settings.integer("version")) > OWN_VERSION:
        raise UnsupportedError(f"{settings.where} has version {version} of zoo's layout; upgrade zoo to read it")
    return None


def _awq(settings: Fields) -> str | None:
    version = settings.text("version", settings.text("format", "gemm"))
    if version.lower() != "gemm":
        return f'is in AWQ\'s "{version}" layout, and zoo reads "gemm"'
    bits = settings.integer("bits", settings.integer("w_bit", 4))
    return None if bits == 4 else f"is in AWQ with {bits} bits"


def gptq_version(settings: Fields) -> str:
    return settings.text("checkpoint_format", settings.text("format", "gptq"))


def _gptq(settings: Fields) -> str | None:
    version = gptq_version(settings)
    version = "marlin" if settings.flag("is_marlin_format", False) else version
    if version.lower() not in ("gptq", "gptq_v2"):
        return f'is in GPTQ\'s "{version}" layout, and zoo reads "gptq" and "gptq_v2"'
    for key in ("rotation", "adapter"):
        if settings.values.get(key):
            return f'is in GPTQ with "{key}", which zoo does not apply'
    return None if (bits := settings.integer("bits", 4)) in _BITS else f"is in GPTQ with {bits} bits"


def _compressed_tensors(settings: Fields) -> str | None:
    if settings.section("transform_config").values:
        return 'has a "transform_config", which zoo does not apply'
    if (sparsity := settings.section("sparsity_config").text("format", "dense")) != "dense":
        return f'is stored as "{sparsity}", which zoo does not read'
    groups = settings.section("config_groups")
    for name, group in groups.values.items():
        if isinstance(group, list):  # A preset's name with its targets. The tensors will show what it is.
            continue
        layout = groups.section(name).text("format", settings.text("format", "dense"))
        if layout.removesuffix("-quantized") not in (
            "dense",
            "mixed-precision",
            "pack",
            "int",
            "float",
            "naive",
            "nvfp4-pack",
        ):
            return f'is in the layout "{layout}" of compressed-tensors, which zoo does not read'
        if (bits := groups.section(name).section("weights").integer("num_bits", 8)) not in _BITS:
            return f"is in compressed-tensors with {bits} bits"
    return None


def _model_opt(settings: Fields) -> str | None:
    algorithm = settings.text("quant_algo", "NVFP4")
    known = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION")
    return None if algorithm.upper() in known else f"is in ModelOpt's {algorithm}, which zoo does not read"


_OBJECTIONS: dict[str, Callable[[Fields], str | None]] = {
    OWN_METHOD: _own,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _model_opt,
}
