"""Which layers an adapter_config.json chooses. peft leaves the factors of any other layer unused."""

import re
from dataclasses import dataclass
from typing import Any, Self

from zoo.fields import Fields

Selector = re.Pattern[str] | tuple[str, ...]  # A pattern for the whole name, or a list of its possible endings.


@dataclass(frozen=True)
class Targets:
    included: Selector | None  # None for every layer.
    excluded: Selector
    blocks: tuple[int, ...]  # Empty for every block.
    parameters: Selector  # Weights that are chosen by their own names, whatever the other keys say.

    @classmethod
    def read(cls, fields: Fields) -> Self:
        everything = fields.values.get("target_modules") in (None, [], "all-linear")
        included = None if everything else _read_selector(fields, "target_modules")
        excluded, parameters = _read_selector(fields, "exclude_modules"), _read_selector(fields, "target_parameters")
        return cls(included, excluded, fields.integers("layers_to_transform"), parameters)

    def chooses_weight(self, layer: str) -> bool:
        return _matches(self.parameters, f"{layer}.weight")

    def key_against(self, names: tuple[str, ...]) -> str | None:
        """Returns the config key that leaves out the layer that goes by these names, or None if the layer is chosen."""
        if any(map(self.chooses_weight, names)):
            return None
        if any(_matches(self.excluded, name) for name in names):
            return "exclude_modules"
        if self.included is None:
            return None
        if not any(_matches(self.included, name) for name in names):
            return "target_modules"
        if self.blocks and isinstance(self.included, tuple) and not set(names) & set(self.included):
            block = re.search(r"\.(\d+)\.", names[0])
            return None if block and int(block[1]) in self.blocks else "layers_to_transform"
        return None


def _read_selector(fields: Fields, key: str) -> Selector:
    value: Any = fields.values.get(key) or []
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return tuple(value)
    try:
        return re.compile(value)
    except (re.error, TypeError):
        fields.refuse(key, "a list of names or a regular expression")


def _matches(selector: Selector, name: str) -> bool:
    if isinstance(selector, tuple):
        return any(f".{name}".endswith(f".{ending}") for ending in selector)
    return bool(selector.fullmatch(name))
