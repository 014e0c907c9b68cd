"""The error for scores and features that are not numbers."""

import torch

from zoo.errors import NumericalError


def not_finite(what: str, dtype: torch.dtype) -> NumericalError:
    """Returns the error for a result that is NaN or infinite.

    Do not raise it for a result that records a gradient: a loss scaler expects overflow, and skips that step.
    """
    is_fp16 = dtype == torch.float16
    advice = "try dtype=torch.bfloat16 or torch.float32 (--dtype)" if is_fp16 else "check the weights and any hooks"
    return NumericalError(f"{what} are NaN or infinite; {advice}")
