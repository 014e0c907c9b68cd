"""Messages, tool calls and tools that arrive as objects (pydantic models, dataclasses, arrays), as plain data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np


def is_record(value: Any) -> bool:
    """Whether `value` has named fields."""
    return isinstance(_unwrapped(value), Mapping)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, (Mapping, type)):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump(by_alias=True) if callable(getattr(value, "model_dump", None)) else value


def to_plain(value: Any) -> Any:
    """Returns a record as a mapping, and a list that pandas read from Parquet as a list. Their items are unchanged."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.tolist()
    return _unwrapped(value)


def to_plain_deep(value: Any) -> Any:
    """Returns a copy of dictionaries and lists at every depth. Not for content parts, whose arrays are pictures."""
    value = value.tolist() if isinstance(value, (np.ndarray, np.generic)) else _unwrapped(value)
    if isinstance(value, Mapping):
        return {key: to_plain_deep(item) for key, item in value.items()}
    return [to_plain_deep(item) for item in value] if isinstance(value, (list, tuple)) else value


def without_nulls(record: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the keys that APIs and data sets fill with None, and pandas with NaN, when they are absent."""
    return {
        key: value
        for key, value in record.items()
        if value is not None and not (isinstance(value, float) and np.isnan(value))
    }
