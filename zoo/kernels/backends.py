"""Which kernels a backend's name means on a device, and where they are found."""

import functools
import importlib
import importlib.util
from typing import Any

import torch

from zoo.errors import KernelError

_FILES = {"triton": "gpu", "cpu": "cpu"}
_CPU = torch.device("cpu")


def resolve_backend(backend: str, device: torch.device) -> str:
    """The backend that `backend` means on `device`. Raises if it cannot run there."""
    on_cpu = device == _CPU or device.type == "cpu"  # The comparison is several times faster than the name.
    if backend == "auto":
        backend = "cpu" if on_cpu else "triton"
    if backend == "cpu" and not on_cpu:
        raise KernelError(f'the cpu kernels cannot run on {device}; use kernels="auto"')
    if backend == "triton" and not _triton_launch().launcher.serves(device):
        raise KernelError(
            f"the triton kernels need a GPU (or TRITON_INTERPRET=1 on a CPU), and the tensors are on {device}; "
            f'use kernels="{"cpu" if on_cpu else "reference"}"'
        )
    return backend


def has_float8_units(device: torch.device) -> bool:
    return _triton_launch().card(device).float8


@functools.cache
def _triton_launch() -> Any:
    if importlib.util.find_spec("triton") is None:
        raise KernelError('Triton is not installed; install it, or use kernels="reference"')
    from zoo.kernels.gpu import launch

    return launch


@functools.cache
def forward_kernel(op: str, backend: str) -> Any:
    """The op's function in its `cpu.py` or `gpu.py`. It is imported only now: numba and Triton cost time and memory."""
    return getattr(importlib.import_module(f"zoo.kernels.ops.{op}.{_FILES[backend]}"), op)


def backward_kernels(op: str, backend: str) -> Any:
    """The op's module `cpu_backward.py` or `gpu_backward.py`."""
    return importlib.import_module(f"zoo.kernels.ops.{op}.{_FILES[backend]}_backward")
