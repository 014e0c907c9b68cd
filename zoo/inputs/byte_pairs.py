"""Byte-level BPE as Qwen uses it: how a token spells its bytes, and a tokenizer.json for a given vocabulary."""

from collections.abc import Mapping, Sequence
from typing import Any

# How Qwen splits text before its merges apply.
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# The visible bytes of Latin-1 are spelled as themselves, and the others from U+0100 on.
_HIDDEN = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
BYTE_OF_CHARACTER = {chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte): byte for byte in range(256)}

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def byte_pair_definition(
    vocabulary: Mapping[str, int], merges: Sequence[Sequence[str]], added: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """The contents of a tokenizer.json. `added` is the "added_tokens_decoder" of a tokenizer_config.json.

    It has version 1.0 of that format, which tokenizers 0.x and 1.x both read. Their classes for building one differ.
    """
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    into_words = {"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": int(index), "content": added[index]["content"]}
            | {flag: added[index].get(flag, False) for flag in _TOKEN_FLAGS}
            for index in sorted(added, key=int)
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [into_words, as_bytes]},
        "post_processor": None,
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": dict(vocabulary), "merges": [list(pair) for pair in merges]},
    }
