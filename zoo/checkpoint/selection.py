"""Choosing the tensors of a checkpoint that belong to the model, and naming them without their prefixes."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Sequence

from zoo.checkpoint.readable import Readable
from zoo.errors import CheckpointError
from zoo.models.config import Config
from zoo.models.config.family import Family, family_of

HEAD = "lm_head.weight"
SCORE = "score.weight"  # a sequence classifier's head
EMBEDDING = "embed_tokens.weight"

# Fine-tunes wrap the decoder in any number of these.
_WRAPPERS = r"(?:(?:model|language_model)\.)*"
_PUBLISHED = ("", "model.", "model.language_model.")
# Older transformers saved the rotary frequencies, which the config gives. Qwen3.5's `mtp` head only drafts tokens.
_IGNORED = re.compile(r"(^|\.)(rotary_emb|rotary_pos_emb)\.inv_freq$|^mtp\.")


def bare(name: str) -> str:
    """Returns a tensor's name without any leading "model." and "language_model."."""
    return re.sub(f"^{_WRAPPERS}", "", name)


def select(tensors: Sequence[Readable], key_prefix: str | None, config: Config, foreign: bool) -> dict[str, Readable]:
    """Returns the model's tensors by their bare names.

    From a published checkpoint, that is all of them. From a larger model that contains a decoder, it is the decoder
    with its head and vision tower. `foreign` says that the config came from elsewhere, so the checkpoint may be such a
    larger model's.
    """
    family = family_of(config.model_type)
    prefix = _find_decoder(tensors, key_prefix, family.landmark)
    if prefix is None or (prefix in _PUBLISHED and key_prefix is None and not foreign):
        return _by_name(((bare(tensor.name), tensor) for tensor in tensors), family)
    root = re.sub(rf"(?:^|(?<=\.)){_WRAPPERS}$", "", prefix)
    in_decoder = re.compile(rf"{re.escape(prefix)}((?:{'|'.join(family.decoder_parts)})\..*)")
    found = [(match[1], tensor) for tensor in tensors if (match := in_decoder.fullmatch(tensor.name))]
    head = "score" if config.classifier else "lm_head"
    for part in (head, "visual") if config.vision else (head,):
        pattern = re.compile(rf"({re.escape(root)}{_WRAPPERS})({part}\..*)")
        matches = [(match, tensor) for tensor in tensors if (match := pattern.fullmatch(tensor.name))]
        part_prefixes = {match[1] for match, _ in matches}
        nearest = min(
            part_prefixes, key=lambda path: (not prefix.startswith(path), abs(len(prefix) - len(path))), default=None
        )
        # A tied decoder needs no head. It takes one only from where a published model has it, since a head anywhere
        # else belongs to another module.
        if (
            part != "lm_head"
            or not config.tie_word_embeddings
            or any(f"{nearest}{end}" == prefix for end in _PUBLISHED)
        ):
            found += [(match[2], tensor) for match, tensor in matches if match[1] == nearest]
    if others := len(tensors) - len(found):
        logging.getLogger("zoo").info(f'using the decoder under "{prefix}", and none of the {others:,} other tensors')
    return _by_name(found, family)


def _find_decoder(tensors: Sequence[Readable], key_prefix: str | None, landmark: str) -> str | None:
    """Returns the prefix of the decoder to load, found by its `landmark` tensor, or None if there is no decoder."""
    pattern = re.compile(rf"((?:.*\.)?)(?<!mtp\.){re.escape(landmark)}")
    prefixes = sorted({match[1] for tensor in tensors if (match := pattern.fullmatch(tensor.name))})
    found = prefixes
    if key_prefix is not None:
        wanted = key_prefix.removesuffix(".") + "." if key_prefix else ""
        found = [wanted] if wanted in prefixes else [prefix for prefix in prefixes if prefix.startswith(wanted)]
        if not found:
            there = f"the checkpoint has {_quoted(prefixes)}" if prefixes else "no tensor's name ends that way"
            raise CheckpointError(f'key_prefix="{key_prefix}" leads to no {landmark}; {there}')
    if len(found) > 1:
        raise CheckpointError(f"the checkpoint has decoders under {_quoted(found)}; name one with key_prefix=")
    return found[0] if found else None


def _quoted(prefixes: Sequence[str]) -> str:
    return " and ".join(f'"{prefix}"' for prefix in prefixes)


def _by_name(tensors: Iterable[tuple[str, Readable]], family: Family) -> dict[str, Readable]:
    found: dict[str, Readable] = {}
    for name, tensor in tensors:
        if _IGNORED.search(name) or any(re.match(pattern, name) for pattern in family.ignored_tensors):
            continue
        if (first := found.setdefault(name, tensor)) is not tensor:
            raise CheckpointError(
                f"{first.name} in {first.files[0].path.name} and {tensor.name} in {tensor.files[0].path.name} "
                "are the same parameter; remove one"
            )
    return found


def drop_later_blocks(tensors: dict[str, Readable], depth: int) -> None:
    for name in list(tensors):
        if (block := re.match(r"layers\.(\d+)\.", name)) and int(block[1]) >= depth:
            del tensors[name]


def settle_head(config: Config, tensors: dict[str, Readable]) -> Config:
    """Decides whether the head is tied, for a config that says so and a checkpoint that stores a head anyway.

    A head that equals the embedding is dropped from `tensors`. One that differs is used, and the returned config is
    untied.
    """
    if not (config.tie_word_embeddings and HEAD in tensors):
        return config
    if EMBEDDING in tensors and not tensors[HEAD].equals(tensors[EMBEDDING]):
        return dataclasses.replace(config, tie_word_embeddings=False)
    tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
    return config


def settle_tower(config: Config, tensors: dict[str, Readable], vision: bool) -> Config:
    """Removes the vision tower from the config and from `tensors`, unless it is both wanted and stored.

    A text-only fine-tune may keep the tower's config and none of its tensors.
    """
    tower = [name for name in tensors if name.startswith("visual.")]
    if vision and tower:
        return config
    for name in tower:
        del tensors[name]
    return dataclasses.replace(config, vision=None)
