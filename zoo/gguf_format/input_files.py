"""From a GGUF file's metadata to the tokenizer, template and settings files that transformers would have saved."""

import json
import re
from collections.abc import Sequence
from typing import Any

from gguf import TokenType

from zoo.checkpoint.input_files import PROCESSOR_FILES, TEMPLATES_FOLDER
from zoo.errors import CheckpointError, UnsupportedError
from zoo.fields import Fields
from zoo.gguf_format.header import Texts, as_written
from zoo.inputs.byte_pairs import QWEN3_5_WORDS, QWEN_WORDS, added_token, byte_level_pipeline
from zoo.inputs.pixel_settings import PROCESSOR_CLASSES, PUBLISHED_PIXELS
from zoo.inputs.tokenizer_files import post_processor

_PREFIX = "tokenizer.ggml."
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one end token. llama.cpp knows these by their text, and a checkpoint lists them in its settings.
_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|end_of_text|>")
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Older files state no sampling. Qwen publishes these values, and warns that greedy thinking repeats itself.
_QWEN_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def texts(metadata: Fields, key: str) -> list[str]:
    value = metadata.values.get(_PREFIX + key)
    return value.decode() if isinstance(value, Texts) else metadata.refuse(_PREFIX + key, "a list of strings")


def _numbers(metadata: Fields, key: str, count: int) -> list[Any]:
    value = metadata.values.get(_PREFIX + key)
    if not isinstance(value, list) or len(value) != count:
        raise CheckpointError(f"{_PREFIX}{key} in {metadata.where} must have a number for each of the {count:,} tokens")
    return value


def _json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def input_files(metadata: Fields, tower: Fields | None) -> dict[str, bytes]:
    """Returns the files by their names. A file without a vocabulary gives none, and its model takes token ids."""
    if metadata.text(_PREFIX + "model", "none") in ("none", "no_vocab"):
        return {}
    tokens = texts(metadata, "tokens")
    kinds = _numbers(metadata, "token_type", len(tokens))
    # Unused tokens at the end only fill the rows of the embedding.
    count = next((index + 1 for index in reversed(range(len(kinds))) if kinds[index] != TokenType.UNUSED), 0)
    tokens, kinds = tokens[:count], kinds[:count]

    def token_id(name: str) -> list[int]:
        key = f"{_PREFIX}{name}_token_id"
        return [index for index in metadata.integers(key) if index < len(tokens)] if key in metadata else []

    named = {role: tokens[index] for role, name in _ROLES.items() for index in token_id(name)}
    is_sentencepiece = metadata.text(_PREFIX + "model") == "llama"
    adds_bos = is_sentencepiece or metadata.text(_PREFIX + "pre", "") == "llama-bpe"
    settings = named | {
        "tokenizer_class": "PreTrainedTokenizerFast",  # That takes tokenizer.json as it is.
        "add_bos_token": metadata.flag(_PREFIX + "add_bos_token", adds_bos),
        "add_eos_token": metadata.flag(_PREFIX + "add_eos_token", False),
    }
    definition = _sentencepiece(metadata, tokens, kinds) if is_sentencepiece else _byte_level(metadata, tokens)
    added = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
    definition["added_tokens"] = [
        added_token(index, {"content": token, "special": added.get(kind, True), "normalized": False})
        for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if token and (kind in added or token in named.values())
    ]
    definition["post_processor"] = post_processor(definition, Fields(settings, metadata.where), named)
    in_order = ("added_tokens", "normalizer", "pre_tokenizer", "post_processor", "decoder", "model")
    ends = [token["id"] for token in definition["added_tokens"] if token["content"] in _ENDS]
    files = {
        "tokenizer.json": _json({"version": "1.0"} | {key: definition[key] for key in in_order}),
        "tokenizer_config.json": _json(settings),
        "generation_config.json": _json(
            _sampling(metadata, [*token_id("eos"), *token_id("eot"), *token_id("eom"), *ends])
        ),
    }
    return files | _templates(metadata) | (_pixel_settings(tower) if tower else {})


def _byte_level(metadata: Fields, tokens: Sequence[str]) -> dict[str, Any]:
    if (model := metadata.text(_PREFIX + "model")) != "gpt2":
        raise UnsupportedError(f'{metadata.where} has a tokenizer of the kind "{model}"; zoo reads "gpt2" and "llama"')
    digits = {"type": "Digits", "individual_digits": True}
    plain = byte_level_pipeline(None)
    pipelines = {
        "qwen2": byte_level_pipeline(QWEN_WORDS),
        "qwen35": byte_level_pipeline(QWEN3_5_WORDS),
        "llama-bpe": byte_level_pipeline(QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")) | {"normalizer": None},
        "smollm": plain | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, plain["pre_tokenizer"]]}},
        "gpt-2": plain,
    }
    if (splitter := metadata.text(_PREFIX + "pre", "default")) not in pipelines:
        raise UnsupportedError(
            f'{metadata.where} has "{splitter}" in {_PREFIX}pre; zoo splits text only as {", ".join(pipelines)}'
        )
    vocabulary, merges = _vocabulary(metadata, tokens), texts(metadata, "merges")
    model_section = {"type": "BPE", "ignore_merges": splitter == "llama-bpe", "vocab": vocabulary, "merges": merges}
    return pipelines[splitter] | {"model": model_section}


def _vocabulary(metadata: Fields, tokens: Sequence[str]) -> dict[str, int]:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if len(vocabulary) < len(tokens):
        twice = next(token for index, token in enumerate(tokens) if vocabulary[token] != index)
        raise CheckpointError(f"{metadata.where} has the token {twice!r:.60} twice; convert the model again")
    return vocabulary


def _sentencepiece(metadata: Fields, tokens: Sequence[str], kinds: Sequence[int]) -> dict[str, Any]:
    """Llama 2's kind. Any two pieces that spell a third are a merge, and those of the highest scores come first."""
    vocabulary = _vocabulary(metadata, tokens)
    scores = _numbers(metadata, "scores", len(metadata.values[_PREFIX + "tokens"]))
    pieces = sorted((index for index, kind in enumerate(kinds) if kind == TokenType.NORMAL), key=lambda i: -scores[i])
    merges = [
        [token[:cut], token[cut:]]
        for token in map(tokens.__getitem__, pieces)
        for cut in range(1, min(len(token), 256))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    adds_space = metadata.flag(_PREFIX + "add_space_prefix", True)
    normalizers: list[Any] = [{"type": "Prepend", "prepend": _SPACE}] * adds_space
    normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": _SPACE})
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": merges},
    }


def _sampling(metadata: Fields, ends: Sequence[int]) -> dict[str, Any]:
    stored = {name: metadata.values.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    settings = {name: as_written(value) for name, value in stored.items() if isinstance(value, int | float)}
    if not settings and metadata.text("general.architecture", "").startswith("qwen"):
        settings = dict(_QWEN_SAMPLING)
    is_sampled = bool(settings.keys() - {"repetition_penalty"}) and settings.get("temperature") != 0
    return settings | {"do_sample": is_sampled, "eos_token_id": list(dict.fromkeys(ends))}


def _templates(metadata: Fields) -> dict[str, bytes]:
    matches = filter(None, (re.fullmatch(r"tokenizer\.chat_template(?:\.(\w{1,64}))?", key) for key in metadata.values))
    return {
        f"{TEMPLATES_FOLDER}/{match[1]}.jinja" if match[1] else "chat_template.jinja": metadata.text(match[0]).encode()
        for match in matches
    }


def _pixel_settings(tower: Fields) -> dict[str, bytes]:
    """An mmproj seldom states limits on the size of pictures. Without them, those of the published models hold."""
    settings: dict[str, Any] = {
        "patch_size": tower.integer("clip.vision.patch_size"),
        "merge_size": tower.integer("clip.vision.spatial_merge_size", 2),
        "temporal_patch_size": 2,
        "processor_class": "Qwen3VLProcessor",
    }
    for key in ("image_mean", "image_std"):
        values = tower.values.get(f"clip.vision.{key}", [0.5] * 3)
        settings[key] = (
            list(map(as_written, values)) if isinstance(values, list) else tower.refuse(f"clip.vision.{key}", "a list")
        )
    files = {}
    for section, name in PROCESSOR_FILES.items():
        noun = section.removesuffix("_processor")
        least, most = PUBLISHED_PIXELS[noun]
        if noun == "image":
            least = tower.integer("clip.vision.image_min_pixels", least)
            most = tower.integer("clip.vision.image_max_pixels", most)
        own = {f"{section}_type": PROCESSOR_CLASSES[noun], "size": {"shortest_edge": least, "longest_edge": most}}
        files[name] = _json(settings | own)
    return files
