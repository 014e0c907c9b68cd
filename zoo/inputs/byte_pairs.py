"""Byte-level BPE as Qwen uses it: how a token spells its bytes, and a tokenizer.json for a given vocabulary."""

from collections.abc import Mapping, Sequence
from typing import Any

# How Qwen splits text before its merges apply. Qwen3.5 keeps combining marks with their letters.
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_WORDS = QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")

# The visible bytes of Latin-1 are spelled as themselves, and the others from U+0100 on.
_UNPRINTABLE = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
BYTE_OF_CHARACTER = {chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte for byte in range(256)}


def added_token(index: int, token: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an entry of "added_tokens", with the library's defaults for the flags that `token` lacks."""
    special = bool(token.get("special"))
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special, "special": special}
    return {**flags, **{key: value for key, value in token.items() if key != "__type"}, "id": index}


def byte_level_pipeline(word_pattern: str | None, add_prefix_space: bool = False) -> dict[str, Any]:
    """Returns the normalizer, pre-tokenizer and decoder: Qwen's if there is a `word_pattern`, otherwise GPT-2's."""
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": False,
        "use_regex": not word_pattern,
    }
    split = {"type": "Split", "pattern": {"Regex": word_pattern}, "behavior": "Isolated", "invert": False}
    return {
        "normalizer": {"type": "NFC"} if word_pattern else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]} if word_pattern else byte_level,
        "decoder": byte_level,
    }


def byte_pair_definition(
    vocabulary: Mapping[str, int], merges: Sequence[Sequence[str]], added: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Returns the contents of a tokenizer.json. `added` is the "added_tokens_decoder" of a tokenizer_config.json.

    It has version 1.0 of that format, which tokenizers 0.x and 1.x both read. Their classes for building one differ.
    """
    return {
        "version": "1.0",
        "added_tokens": [added_token(int(index), added[index]) for index in sorted(added, key=int)],
        **byte_level_pipeline(QWEN_WORDS),
        "post_processor": None,
        "model": {"type": "BPE", "vocab": dict(vocabulary), "merges": [list(pair) for pair in merges]},
    }
