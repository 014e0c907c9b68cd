"""Byte counts as people write them."""

import re

from zoo.errors import InputError


def parse_size(size: int | str, option: str) -> int:
    """Returns the bytes in `size`: a count, or text such as "4GB" (powers of 1000) or "512 MiB" (powers of 1024)."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    if match:
        number, prefix, binary = match.groups()
        count = int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
        if count > 0:
            return count
    raise InputError(f'{option} must be a positive number of bytes or a size such as "4GB", not {size!r}')


def format_size(count: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"
