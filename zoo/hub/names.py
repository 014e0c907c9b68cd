"""Short names of published models."""


def _qwen(*names: str) -> dict[str, str]:
    return {name: f"Qwen/{name}" for name in names}


def _instruct(owner: str, *names: str) -> dict[str, str]:
    return {name: f"{owner}/{name}-Instruct" for name in names}


_VL = [f"Qwen3-VL-{size}" for size in ("2B", "4B", "8B", "32B", "30B-A3B", "235B-A22B")]

# Short name to hub id.
MODELS = {
    **_qwen(*(f"Qwen3-{size}" for size in ("0.6B", "1.7B", "4B", "8B", "14B", "32B", "30B-A3B", "235B-A22B"))),
    **_qwen(
        *(f"Qwen3-{size}-{kind}-2507" for size in ("4B", "30B-A3B", "235B-A22B") for kind in ("Instruct", "Thinking"))
    ),
    **_qwen(*(f"Qwen3-{size}-Base" for size in ("0.6B", "1.7B", "4B", "8B", "14B", "30B-A3B"))),
    **_qwen(*(f"Qwen3-Embedding-{size}" for size in ("0.6B", "4B", "8B"))),
    **_instruct("Qwen", *_VL),
    **_qwen(*(f"{name}-Thinking" for name in _VL)),
    **_qwen(*(f"Qwen3.5-{size}" for size in ("0.8B", "2B", "4B", "9B", "27B", "35B-A3B", "122B-A10B", "397B-A17B"))),
    **_qwen("Qwen3.6-35B-A3B"),
    **_qwen(*(f"Qwen3-{size}-FP8" for size in ("0.6B", "1.7B", "4B", "8B", "14B", "32B", "30B-A3B", "235B-A22B"))),
    **_qwen("Qwen3-VL-30B-A3B-Thinking-FP8", "Qwen3.5-27B-FP8", "Qwen3.5-35B-A3B-FP8"),
    **_instruct("HuggingFaceTB", "SmolLM2-135M", "SmolLM2-360M", "SmolLM2-1.7B"),
}

_SPELLINGS = {
    spelling.lower(): hub_id for name, hub_id in MODELS.items() for spelling in (name, hub_id, hub_id.split("/")[1])
}


def hub_id_of(name: str) -> str | None:
    """The hub id of a listed model, from its short name, its repository's name or its id, in any letter case."""
    return _SPELLINGS.get(name.lower())
