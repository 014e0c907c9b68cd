"""Everything a user can get wrong raises one of these, with the cause and the cure in its message."""

import difflib
import numbers
from collections.abc import Iterable


class ZooError(Exception):
    """The base of every error that zoo raises on purpose."""


class InputError(ZooError, ValueError):
    """A prompt, image, tensor or option is not valid."""


class PromptTooLongError(InputError):
    """A prompt does not fit the model's context."""


class ModelNotFoundError(ZooError):
    """No model goes by that name or path."""


class HubRefusedError(ZooError):
    """The hub answered, and would not serve the model."""


class HubUnreachableError(ZooError):
    """The hub did not answer, and the model is not in the local cache."""


class CheckpointError(ZooError):
    """A file or tensor of the checkpoint is missing, damaged or at odds with its config."""


class UnsupportedError(ZooError):
    """The checkpoint needs an architecture, format or setting that zoo does not implement."""


class StorageError(ZooError):
    """A folder of results cannot be read or written, or holds those of another job."""


class KernelError(ZooError):
    """The chosen backend cannot serve this call."""


class CacheFullError(ZooError):
    """Keys and values need more than `cache_memory`."""


class MemoryBudgetError(ZooError, MemoryError):
    """The work does not fit in `max_memory`. `least` is the budget, in bytes, in which it would."""

    def __init__(self, message: str, least: int = 0) -> None:
        super().__init__(message)
        self.least = least


class NumericalError(ZooError):
    """The model produced logits, scores or features that are not finite."""


def require_count(name: str, value: object) -> None:
    """Raises unless the value of this option is a positive integer, or None."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1):
        raise InputError(f"{name} must be a positive integer, not {value!r:.60}")


def suggestion(word: object, known: Iterable[str]) -> str:
    """A clause to append to a message, naming the known word nearest to a misspelt one. Empty if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f" (did you mean {by_lower_case[nearest[0]]}?)" if nearest else ""
