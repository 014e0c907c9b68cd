"""The error for scores and features that are not numbers."""

import torch

from zoo.errors import NumericalError


def not_finite(what: str, dtype: torch.dtype) -> NumericalError:
    """Not for results that record a gradient: a loss scaler expects overflow, and skips that step."""
    narrow = dtype == torch.float16
    cure = "try dtype=torch.bfloat16 or torch.float32 (--dtype)" if narrow else "check the weights and any hooks"
    return NumericalError(f"{what} are NaN or infinite; {cure}")
