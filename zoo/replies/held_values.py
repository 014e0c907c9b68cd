"""How a value is written in an XML call that is held to its schema, for the grammar and for reading it back.

A string stands as it is, and all else as JSON. Only llguidance's JSON can hold a string to a pattern or a format, so
such a string keeps its quotes.
"""

import itertools
import json
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from zoo.replies.tool_schemas import resolve_ref
from zoo.sampling.grammar import ENFORCED_FORMATS, fits, json_rule, literal

_CLOSING_TAG = "</parameter>"
END_OF_VALUE = r"\n?<\/parameter>\n"  # as a regular expression; models leave the first line break out at times
_RESTRICTING = {
    "type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "minLength", "maxLength", "pattern", "format",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "items", "prefixItems", "minItems",
    "maxItems", "properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties",
}  # fmt: skip
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # Qwen's template writes these, so the models do too.
_TYPES_WITHOUT_WORDS = ("string", "integer", "number", "array", "object")
_DEEPEST = 8


def load_held_json(text: str) -> Any:
    """Parses JSON that a grammar allowed. A number that no float can hold becomes the largest that one can."""

    def nearest(spelling: str) -> float:
        return math.copysign(min(abs(float(spelling)), sys.float_info.max), float(spelling))

    return json.loads(text, parse_float=nearest)


def keywords_of(schema: Mapping[str, Any]) -> set[str]:
    """Returns the keywords that restrict a value and can be enforced."""
    return (schema.keys() & _RESTRICTING) - ({"format"} if schema.get("format") not in ENFORCED_FORMATS else set())


def alternatives(schema: Any, root: Any, depth: int = 0) -> Iterator[Mapping[str, Any]]:
    """Yields schemas of which a value has to fit one, with references and unions opened as far as they stand alone."""
    if not isinstance(schema, Mapping):
        yield from [] if schema is False else [{}]
        return
    if schema.get("nullable") is True:  # as OpenAPI and transformers write it
        yield {"type": "null"}
    keywords, parts = keywords_of(schema), None
    if keywords == {"$ref"} and (target := resolve_ref(root, schema)) is not None:
        parts = [target]
    elif keywords in ({"anyOf"}, {"oneOf"}, {"allOf"}) and isinstance(listed := schema[min(keywords)], list):
        parts = listed if keywords != {"allOf"} or len(listed) == 1 else None
    elif isinstance(schema.get("type"), list) and not keywords & {"enum", "const"}:
        parts = [{**schema, "type": kind} for kind in schema["type"]]
    if parts is None or depth == _DEEPEST:
        yield schema
    else:
        for part in parts:
            yield from alternatives(part, root, depth + 1)


@dataclass
class Spelling:
    """The texts that may stand for a value."""

    words: dict[str, Any] = field(default_factory=dict)  # single texts, with their values
    lengths: list[tuple[int, int | None]] = field(default_factory=list)  # of free text: the least and the most
    json_schema: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, schema: Any, root: Any) -> Self:
        spelling = cls()
        in_json = [rest for part in alternatives(schema, root) if (rest := spelling._take_texts(part)) is not None]
        if in_json:
            union = {"anyOf": in_json}
            refers_to_root = (moved := _moved(union)) != union
            spelling.json_schema = moved | {"$defs": {"root": _moved(root)}} if refers_to_root else moved
            may_be_a_word = any(part.get("type") not in _TYPES_WITHOUT_WORDS for part in in_json)
            for word, value in _PYTHON_WORDS.items() if may_be_a_word else ():
                if fits(spelling.json_schema or {}, json.dumps(value)):
                    spelling.words.setdefault(word, value)
        return spelling

    def _take_texts(self, schema: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """Takes over the strings that can stand bare, and returns a schema for the other values, if there are any."""
        keywords, kind = keywords_of(schema), schema.get("type")
        if not keywords or (kind == "string" and keywords <= {"type", "minLength", "maxLength"}):
            least, most = schema.get("minLength", 0), schema.get("maxLength")
            if not (type(least) is int and (most is None or (type(most) is int and most >= least))):
                return schema
            self.lengths.append((least, most))
            return None if keywords else schema
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        allows_strings = kind in (None, "string") or (isinstance(kind, list) and "string" in kind)
        if not (keywords - {"type"} in ({"enum"}, {"const"}) and isinstance(values, list) and allows_strings):
            return schema
        bare = {value: value for value in values if isinstance(value, str) and _CLOSING_TAG not in value}
        self.words |= bare
        others = [value for value in values if (value not in bare if isinstance(value, str) else kind != "string")]
        return {"enum": others, **({"type": kind} if kind else {})} if others else None

    def rules(self, name: str) -> list[str]:
        """Returns the rules for the value and its closing tag. The first is called `name`."""
        end = f"\n{_CLOSING_TAG}\n"
        # A text and its end are one terminal, since the lexer never steps back to give up a line break.
        texts = [*itertools.starmap(_free_text, self.lengths), *(literal(word + end) for word in self.words)]
        branches, rules = [], []
        if texts:
            branches.append(f"{name}_text")
            rules.append(f"{name}_text[lazy]: {' | '.join(texts)}")  # It ends at the first closing tag.
        if self.json_schema and (0, None) not in self.lengths:  # Otherwise JSON is among the texts.
            branches.append(f"{name}_json {literal(end)}")
            rules.append(json_rule(f"{name}_json", self.json_schema))
        return [f"{name}: {' | '.join(branches)}", *rules]

    def read(self, text: str) -> Any:
        if text in self.words:
            return self.words[text]
        try:
            value = load_held_json(text)
            is_json = not self.lengths or (
                self.json_schema and fits(self.json_schema, json.dumps(value, ensure_ascii=False))
            )
        except (ValueError, RecursionError):
            return text
        return value if is_json else text


def _free_text(least: int, most: int | None) -> str:
    not_shorter = f" & ~/(?s:.){{0,{least - 1}}}{END_OF_VALUE}(?s:.*)/" if least > 0 else ""
    return f"(/(?s:.){{0,{'' if most is None else most}}}{END_OF_VALUE}/{not_shorter})"


def _moved(schema: Any) -> Any:
    """Returns a copy whose references lead into `#/$defs/root`."""
    if isinstance(schema, (list, tuple)):
        return list(map(_moved, schema))
    if not isinstance(schema, Mapping):
        return schema
    copy = {key: _moved(value) for key, value in schema.items()}
    if isinstance(reference := copy.get("$ref"), str) and reference.startswith("#"):
        copy["$ref"] = f"#/$defs/root{reference[1:]}"
    return copy
