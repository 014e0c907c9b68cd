"""A tokenizer.json whose sections can be edited before the library reads it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from zoo.errors import CheckpointError
from zoo.fields import read_text

_MERGES = re.compile(r',\s*"merges"\s*:\s*\[')
# What is read or edited, in the order in which the library writes it.
_EDITED_KEYS = ("added_tokens", "normalizer", "pre_tokenizer", "decoder", "model", "vocab")


@dataclass
class TokenizerJson:
    sections: dict[str, Any]
    # The library writes the merges last. Parsing and printing them would double the time that loading takes, so they
    # stay text, with the two braces that end the file.
    unparsed_end: str = ""

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path)
        end = ""
        merges = _MERGES.search(text)
        places = [text.find(f'"{key}":') for key in _EDITED_KEYS]
        if merges and (order := [0, *places, merges.start()]) == sorted(order):
            text, end = text[: merges.start()] + "}}", text[merges.start() :]
        try:
            sections = json.loads(text)
            len(sections["model"]["vocab"])  # Raises unless there is a vocabulary.
        except (ValueError, LookupError, TypeError) as error:
            raise CheckpointError(f"{path} is not a tokenizer ({error}); download it again") from error
        return cls(sections, end)

    def text(self) -> str:
        model_last = {key: self.sections[key] for key in sorted(self.sections, key=lambda key: key == "model")}
        printed = json.dumps(model_last)
        return printed.removesuffix("}}") + self.unparsed_end if self.unparsed_end else printed
