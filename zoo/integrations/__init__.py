"""zoo within other libraries. Each integration imports its library, and so is imported at its first use."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zoo.integrations import transformers as transformers
else:

    def __getattr__(name: str) -> object:
        if name != "transformers":
            raise AttributeError(f"module 'zoo.integrations' has no attribute {name!r}")
        return importlib.import_module(f"zoo.integrations.{name}")
