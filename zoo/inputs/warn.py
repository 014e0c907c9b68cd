"""Warnings about a prompt or a checkpoint's input files."""

import warnings


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
