"""A checkpoint's tokenizer files, combined into the one tokenizer.json that gives transformers' ids.

transformers takes the vocabulary and the merges from tokenizer.json, or else from vocab.json and merges.txt. The way of
splitting text belongs to the tokenizer's class, and tokens may be added in any of four files.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from zoo.errors import CheckpointError, UnsupportedError
from zoo.fields import Fields, Folder, read_text
from zoo.inputs.byte_pairs import QWEN3_5_WORDS, QWEN_WORDS, added_token, byte_level_pipeline, byte_pair_definition
from zoo.inputs.tokenizer_json import TokenizerJson
from zoo.inputs.warn import warn
from zoo.models.config.family import family_of

_END = "<|endoftext|>"
# The byte-level classes, each with the tokens that it names unless the settings do.
_CLASS_TOKENS = {
    "Qwen2Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "Qwen3_5Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
}
# Named tokens that the vocabulary lacks get their ids in this order.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


@dataclass(frozen=True)
class TokenizerFiles:
    path: Path  # of the file with the vocabulary
    source: str  # the text of a tokenizer.json
    settings: Fields  # tokenizer_config.json, with special_tokens_map.json over it
    named_tokens: dict[str, str]  # `eos_token` and its like

    @classmethod
    def read(cls, folder: Folder, model_type: str) -> Self:
        settings = _read_settings(folder)
        _warn_of_unapplied(settings)
        tokenizer_class = _class_name(settings, model_type)
        path = folder / "tokenizer.json"
        has_tokenizer_json = path.exists()
        if has_tokenizer_json:
            file = TokenizerJson.read(path)
        else:
            path = folder / "vocab.json"
            file = TokenizerJson(_read_vocabulary_and_merges(folder, tokenizer_class))

        definition = file.sections
        named = _named_tokens(settings)
        if tokenizer_class in _CLASS_TOKENS and _is_bpe(definition) and _is_byte_level(definition):
            definition |= byte_level_pipeline(
                _word_pattern(tokenizer_class, settings), settings.flag("add_prefix_space", False)
            )
            definition["model"] |= {"dropout": None, "ignore_merges": False}
            defaults = _CLASS_TOKENS[tokenizer_class]
            named = {role: {"content": text} for role, text in defaults.items() if role not in settings.values} | named
        elif tokenizer_class == "LlamaTokenizer" and _is_bpe(definition) and not _is_byte_level(definition):
            definition |= _sentencepiece_pipeline(settings)
        definition["added_tokens"] = _added_tokens(definition, folder, settings, named)
        texts = {role: token["content"] for role, token in named.items()}
        if not has_tokenizer_json:  # tokenizer.json says itself what goes around a text.
            definition["post_processor"] = post_processor(definition, settings, texts)
        return cls(path, file.text(), settings, texts)


def _read_settings(folder: Folder) -> Fields:
    config = folder / "tokenizer_config.json"
    special = folder / "special_tokens_map.json"
    settings = Fields.read(config, optional=True)
    # The older special_tokens_map.json is ignored beside newer settings, or beside an adapter's settings that replace
    # those of its own folder.
    if "added_tokens_decoder" in settings or (config.exists() and special.parent != config.parent):
        return settings
    older = dict(Fields.read(special, optional=True).values)
    if "additional_special_tokens" in settings:  # As in transformers, this list alone is not replaced.
        older.pop("additional_special_tokens", None)
    return Fields({**settings.values, **older}, settings.where)


def _warn_of_unapplied(settings: Fields) -> None:
    for key in ("split_special_tokens", "fast_tokenizer_files"):
        if settings.values.get(key):
            warn(f'{settings.where} sets "{key}", which zoo does not apply')
    # Without the second key, transformers leaves the output of a BPE tokenizer alone too.
    key = "clean_up_tokenization_spaces"
    if settings.values.get(key) and settings.values.get(f"{key}_for_bpe_even_though_it_will_corrupt_output"):
        warn(f'{settings.where} sets "{key}"; zoo keeps the spaces that the model writes')


def _class_name(settings: Fields, model_type: str) -> str:
    family = family_of(model_type)
    if family.tokenizer_is_misnamed:
        return family.tokenizer_class
    return settings.text("tokenizer_class", family.tokenizer_class).removesuffix("Fast")


def _word_pattern(tokenizer_class: str, settings: Fields) -> str | None:
    """Returns the pattern that splits text into words. Qwen3.5's settings state theirs, whatever class they name."""
    if tokenizer_class == "GPT2Tokenizer":
        return None
    return QWEN3_5_WORDS if tokenizer_class == "Qwen3_5Tokenizer" else settings.text("pretokenize_regex", QWEN_WORDS)


def _sentencepiece_pipeline(settings: Fields) -> dict[str, Any]:
    """Returns Llama's pre-tokenizer, which puts a space before the text, and with "legacy" after each added token."""
    scheme = "always" if settings.flag("legacy", False) else "first"
    spaces = {
        "type": "Metaspace",
        "replacement": "\N{LOWER ONE EIGHTH BLOCK}",
        "prepend_scheme": scheme if settings.flag("add_prefix_space", True) else "never",
        "split": False,
    }
    return {"normalizer": None, "pre_tokenizer": spaces}


def _read_vocabulary_and_merges(folder: Folder, tokenizer_class: str) -> dict[str, Any]:
    vocabulary = Fields.read(folder / "vocab.json")
    path = folder / "merges.txt"
    if tokenizer_class not in _CLASS_TOKENS:
        raise UnsupportedError(
            f'{vocabulary.where} is for the "tokenizer_class" {tokenizer_class}, whose way of splitting text zoo does '
            "not know; save the tokenizer with transformers, which writes a tokenizer.json"
        )
    merges = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (pair := line.split()) or line.startswith("#version"):
            continue
        if len(pair) != 2 or "".join(pair) not in vocabulary:
            raise CheckpointError(f"line {number} of {path} is not a merge of {vocabulary.where}; download both again")
        merges.append(pair)
    return byte_pair_definition(vocabulary.values, merges, {})


def _is_bpe(definition: Mapping[str, Any]) -> bool:
    """Whether this is BPE in version 1 of the format. transformers cannot read version 2, so that is left as it is."""
    return definition.get("version", "1.0") == "1.0" and definition["model"].get("type", "BPE") == "BPE"


def _is_byte_level(definition: Mapping[str, Any]) -> bool:
    return '"ByteLevel"' in json.dumps([definition.get("pre_tokenizer"), definition.get("decoder")])


def _parse_token(value: Any, key: str, settings: Fields) -> dict[str, Any]:
    """Returns a token as an object. The settings give either its text, or an object with the text and flags."""
    token = {"content": value} if isinstance(value, str) else value
    if not isinstance(token, dict) or not isinstance(token.get("content"), str):
        raise CheckpointError(f'"{key}" in {settings.where} has {value!r:.60} in place of a token')
    return token


def _named_tokens(settings: Fields) -> dict[str, dict[str, Any]]:
    named = {key: value for key, value in settings.values.items() if key.endswith("_token")}
    if isinstance(extra := settings.values.get("extra_special_tokens"), dict):
        named |= extra
    return {
        key: _parse_token(value, key, settings)
        for key, value in named.items()
        if value and isinstance(value, str | dict)
    }


def _listed_tokens(settings: Fields) -> list[dict[str, Any]]:
    """Returns the special tokens that have no role. "additional_special_tokens" is the older key for them."""
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(listed := settings.values.get(key), list) and listed:
            return [_parse_token(value, key, settings) for value in listed]
    return []


def _numbered_tokens(definition: Mapping[str, Any], folder: Folder, settings: Fields) -> Iterator[tuple[int, Any]]:
    """Yields the added tokens that some file gives an id. Of two with the same id, the later one counts."""
    if "added_tokens_decoder" not in settings:
        older = Fields.read(folder / "added_tokens.json", optional=True)
        yield from ((older.integer(text, least=0), {"content": text}) for text in older.values)
    yield from ((token["id"], token) for token in definition.get("added_tokens") or ())
    for index, token in settings.section("added_tokens_decoder").values.items():
        if not index.isdecimal():
            raise CheckpointError(f'"added_tokens_decoder" in {settings.where} has {index!r:.60} in place of an id')
        yield int(index), _parse_token(token, "added_tokens_decoder", settings)


def _added_tokens(
    definition: Mapping[str, Any], folder: Folder, settings: Fields, named: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Returns "added_tokens". The stated ids only order them: a token outside the vocabulary takes the next free id."""
    numbered = dict(_numbered_tokens(definition, folder, settings))
    tokens = {numbered[index]["content"]: numbered[index] for index in sorted(numbered)}
    by_role = [named[role] for role in dict.fromkeys([*_ROLES, *named]) if role in named]
    for token in (*by_role, *_listed_tokens(settings)):
        tokens[token["content"]] = tokens.get(token["content"], token) | {"special": True}

    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):  # A Unigram model lists its pieces with their scores.
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    new = [text for text in tokens if text and text not in vocabulary]
    new_ids = {text: index for index, text in enumerate(new, len(vocabulary))}
    return [added_token(new_ids.get(text) or vocabulary[text], token) for text, token in tokens.items() if text]


def post_processor(definition: Mapping[str, Any], settings: Fields, named: Mapping[str, str]) -> Any:
    """Returns the post-processor for `add_bos_token` and `add_eos_token`."""
    before, after = (
        [named[role]] if role in named and settings.flag(f"add_{role}", False) else []
        for role in ("bos_token", "eos_token")
    )
    if not before + after:
        return None
    ids = {token["content"]: token["id"] for token in definition["added_tokens"]}
    pieces: list[Any] = [{"SpecialToken": {"id": text, "type_id": 0}} for text in before + after]
    pieces.insert(len(before), {"Sequence": {"id": "A", "type_id": 0}})
    return {
        "type": "TemplateProcessing",
        "single": pieces,
        "pair": [*pieces, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {text: {"id": text, "ids": [ids[text]], "tokens": [text]} for text in before + after},
    }
