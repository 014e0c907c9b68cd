"""Optional dependencies, looked for without importing them."""

import importlib.util

from zoo.errors import ZooError


class MissingExtraError(ZooError, ImportError):
    """A feature needs packages that are not installed."""


def require_extra(extra: str, feature: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise MissingExtraError(f'{feature} needs {", ".join(missing)}; run pip install ".[{extra}]" in zoo\'s folder')
