"""Tool calls that are held to a grammar: its rules, in either of Qwen's forms, and the reading of what they allow.

Such a call has one reading, so none of the mending in `call_syntax.py` applies to it.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from zoo.errors import InputError
from zoo.replies.call_syntax import CLOSE, FUNCTION, OPEN, ParsedCall
from zoo.replies.held_values import END_OF_VALUE, Spelling, alternatives, keywords_of, load_held_json
from zoo.replies.reply import ToolCall
from zoo.replies.tool_schemas import TextUse
from zoo.sampling.grammar import json_rule, literal
from zoo.sampling.tool_choice import Function

_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
_PARAMETER = re.compile(rf"<parameter=([^\n]*)>\n(?>(.*?){END_OF_VALUE})", re.DOTALL)
_XML_CALL = re.compile(
    rf"{OPEN}\n{FUNCTION}(?P<name>[^\n]*)>\n(?P<body>(?:{_PARAMETER.pattern})*+)</function>\n{CLOSE}", re.DOTALL
)
_JSON_CALL = re.compile(rf"{OPEN}\n(\{{[^\n]*)\n{CLOSE}")
_JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_ANY_KEY = r"/[A-Za-z_][\w.\-]{0,63}/"


class HeldFunction:
    def __init__(self, function: Function, xml: bool) -> None:
        if not isinstance(function.schema, Mapping):
            raise InputError("its parameters must be a JSON schema")
        self.name, self._xml = function.name, xml
        self._root = {key: value for key, value in function.schema.items() if key not in ("$schema", "$id", "type")}
        if not function.schema:
            self._root["properties"] = {}
        self._spellings: dict[str, Spelling] = {}

    def rules(self, name: str) -> list[str]:
        """Returns the rules for what stands between the call's tags. The first is called `name`."""
        if self._xml:
            return self._xml_rules(name)
        head = f'\n{{"name": {json.dumps(self.name, ensure_ascii=False)}, "arguments": '
        schema = {"type": "object", **self._root}
        if "properties" in schema and not schema.keys() & _COMBINING:  # No arguments are made up.
            schema = {"additionalProperties": False, **schema, "properties": _properties(schema)}
        return [
            f"{name}: {literal(head)} {name}_json {literal('}' + chr(10))}",
            json_rule(f"{name}_json", schema),
        ]

    def _xml_rules(self, name: str) -> list[str]:
        rules: list[str] = []
        bodies = []

        def value_rule(schema: Any) -> str:
            rules.extend(Spelling.of(schema, self._root).rules(value := f"{name}_{len(rules)}"))
            return value

        for arguments in self._argument_sets():
            if unsupported := keywords_of(arguments) & _COMBINING:
                raise InputError(f"an XML call cannot follow {min(unsupported)} at the top of its parameters")
            properties, parts = _properties(arguments), []
            for key, schema in properties.items():
                head = literal(f"<parameter={_on_one_line(key)}>\n")
                parts.append(f"({head} {value_rule(schema)}){'' if key in arguments.get('required', ()) else '?'}")
            others = arguments.get("additionalProperties", "properties" not in arguments)
            if others is not False and not properties:
                parts.append(rf'("<parameter=" {_ANY_KEY} ">\n" {value_rule(others)})*')
            bodies.append(" ".join([*parts, literal("</function>\n")]))
        head = literal(f"\n{FUNCTION}{_on_one_line(self.name)}>\n")
        return [f"{name}: {head} ({' | '.join(bodies)})", *rules]

    def _argument_sets(self) -> Iterator[Mapping[str, Any]]:
        """Yields schemas of which the arguments have to fit one. A union that only requires some of them is opened."""
        for arguments in alternatives(self._root, self._root):
            parts = arguments.get("anyOf")
            if not (isinstance(parts, list) and parts and all(map(_only_requires, parts))):
                yield arguments
                continue
            rest = {key: value for key, value in arguments.items() if key != "anyOf"}
            yield from (rest | {"required": [*_required(rest), *_required(part)]} for part in parts)

    def _spelling(self, key: str) -> Spelling:
        if key not in self._spellings:
            objects = list(self._argument_sets())
            named = [properties[key] for properties in map(_properties, objects) if key in properties]
            schemas = named or [arguments.get("additionalProperties", {}) for arguments in objects]
            self._spellings[key] = Spelling.of({"anyOf": schemas}, self._root)
        return self._spellings[key]

    def read_xml_value(self, name: str, text: str) -> Any:
        return self._spelling(name).read(text)

    def read_json_value(self, name: str, value: Any) -> Any:
        return value

    def use_of_text(self, name: str) -> TextUse:
        if not self._xml:
            return "also"
        spelling = self._spelling(name)
        return "never" if not spelling.lengths else "also" if spelling.json_schema else "only"


def _required(schema: Mapping[str, Any]) -> list[Any]:
    if not isinstance(required := schema.get("required", []), list):
        raise InputError('"required" must be a list')
    return required


def _only_requires(schema: Any) -> bool:
    return isinstance(schema, Mapping) and keywords_of(schema) == {"required"}


def loosened(schema: Any) -> dict[str, Any]:
    """Returns a schema with only the names of the arguments and their types, or one for any arguments."""
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    if not isinstance(properties, Mapping):
        return {"type": "object"}
    kinds = {name: value.get("type") if isinstance(value, Mapping) else None for name, value in properties.items()}
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    return {
        "properties": {name: {"type": kind} if kind in _JSON_TYPES else {} for name, kind in kinds.items()},
        "required": [name for name in properties if name in required],
    }


def _properties(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the schema of each argument, also of one that is only named as required."""
    listed, required = schema.get("properties") or {}, _required(schema)
    if not isinstance(listed, Mapping):
        raise InputError('"properties" must be an object')
    unlisted = {str(key): schema.get("additionalProperties") or {} for key in required if str(key) not in listed}
    return {**{key: value for key, value in listed.items() if value is not False}, **unlisted}


def _on_one_line(name: str) -> str:
    if "\n" in name:
        raise InputError(f"the name {name!r:.60} has a line break, which an XML call cannot hold")
    return name


def reply_rules(
    functions: Sequence[HeldFunction], tag: Callable[[str], str], *, single: bool, free_text: bool
) -> list[str]:
    """Returns the rules of `calls`. With `free_text`, that is any text, which calls may follow.

    `tag` gives a tag as the grammar has to name it, which is by its id if it is a token of its own.
    """
    without_a_call = f"TEXT: /(?s:.*)/ & ~/(?s:.*){OPEN}(?s:.*)/"
    if not functions:
        return ["calls: TEXT", without_a_call]
    names = [f"function_{index}" for index in range(len(functions))]
    more = "" if single else rf' ("\n" {tag(OPEN)} call)*'
    if not free_text:
        rules = [f"calls: {tag(OPEN)} call{more}"]
    elif tag(OPEN) != literal(OPEN):
        rules = [f"calls: TEXT ({tag(OPEN)} call{more})?", without_a_call]
    else:
        rules = [f"calls: TEXT | opening call{more}", "TEXT: /(?s:.*)/", f"opening[lazy]: TEXT {literal(OPEN)}"]
    rules.append(f"call: ({' | '.join(names)}) {tag(CLOSE)}")
    return rules + [rule for name, function in zip(names, functions, strict=True) for rule in function.rules(name)]


def read_held_call(text: str, start: int, functions: Mapping[str, HeldFunction], last: bool) -> ParsedCall | None:
    """Like `read_call`, for a reply that keeps to `reply_rules`."""
    if not text.startswith(OPEN, start):
        return ParsedCall(start + 1)
    if (xml := _XML_CALL.match(text, start)) and (function := functions.get(xml["name"])):
        arguments = {key: function.read_xml_value(key, value) for key, value in _PARAMETER.findall(xml["body"])}
        return ParsedCall(xml.end(), ToolCall(function.name, arguments))
    if match := _JSON_CALL.match(text, start):
        try:
            return ParsedCall(match.end(), ToolCall(**load_held_json(match[1])))
        except (ValueError, TypeError, RecursionError):  # Python reads no integer of thousands of digits.
            return ParsedCall(match.end())
    return ParsedCall(len(text)) if last else None
