"""Whether kernels are timed on the card. It is apart from `tuning.py`, which cannot be imported without Triton."""

import os

import torch

from zoo.errors import InputError

_turned_off = False


def turn_off() -> None:
    """From now on, every kernel of this process uses its first guess."""
    global _turned_off
    _turned_off = True


def is_on() -> bool:
    setting = os.environ.get("ZOO_TUNE") or "1"
    if setting not in ("0", "1"):
        raise InputError(f"ZOO_TUNE must be 0 or 1, not {setting!r}")
    return setting == "1" and not _turned_off and not torch.are_deterministic_algorithms_enabled()
