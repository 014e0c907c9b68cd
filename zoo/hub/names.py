"""Short names of published models. Each family lists its own."""

import re

from zoo.models.config.family import FAMILIES


def short_names() -> dict[str, str]:
    """Each short name with its hub id. Qwen's come first."""
    names = [entry for family in FAMILIES.values() for entry in family.short_names.items()]
    return dict(sorted(names, key=lambda entry: not entry[1].startswith("Qwen/")))


def hub_id_of(name: str) -> str | None:
    """The hub id of a listed model, from its short name, its repository's name or its id, in any letter case."""
    for short_name, hub_id in short_names().items():
        if name.lower() in (short_name.lower(), hub_id.lower(), hub_id.rpartition("/")[2].lower()):
            return hub_id
    return None


def unlisted_hub_id(name: str) -> str | None:
    """The id that a bare name like those of Qwen's repositories would have. The hub says whether there is one."""
    return f"Qwen/{name}" if re.fullmatch(r"(?i)((code)?qwen\d[\w.]*|qwq)-[\w.-]+", name) else None
