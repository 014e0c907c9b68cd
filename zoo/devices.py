"""Devices and dtypes as users name them."""

import torch

from zoo.errors import InputError

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def parse_device(device: torch.device | str | int | None) -> torch.device:
    """Returns the named device. The default is the current GPU if there is one, and otherwise the CPU."""
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}') from error
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise InputError(f'there is no device {parsed}: PyTorch sees {torch.cuda.device_count()} GPUs; use "cpu"')
    if parsed.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device() if parsed.index is None else parsed.index)
    if parsed.type not in ("cpu", "meta") and parsed.type != getattr(
        torch.accelerator.current_accelerator(True), "type", None
    ):
        raise InputError(f'there is no device {parsed} here; use "cpu"')
    return torch.device("cpu") if parsed.type == "cpu" else parsed


def kind_of(device: torch.device) -> str:
    """Returns "cpu" or "gpu", the key in tables of sizes that differ between the two."""
    return "cpu" if device.type == "cpu" else "gpu"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(dtype: torch.dtype | str | None, option: str, *others: str) -> torch.dtype | None:
    """`others` are further values of the option, which the caller has looked for, and which an error lists too."""
    if dtype is None or dtype == "auto":
        return None
    name = dtype_name(dtype).lower()
    if _ALIASES.get(name, name) not in DTYPES:
        raise InputError(f"{option} must be one of {', '.join([*DTYPES, *others])}, not {dtype!r}")
    return DTYPES[_ALIASES.get(name, name)]


def default_activations(device: torch.device, stored: torch.dtype) -> torch.dtype:
    """Returns the activations' dtype: fp32 on a CPU, elsewhere the weights', or fp16 on a card without bf16."""
    if device.type == "cpu":
        return torch.float32
    before_ampere = (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0)
    )
    return torch.float16 if stored == torch.bfloat16 and before_ampere else stored
