"""What a tool's JSON schema says of its parameters, and the values that their text stands for."""

import ast
import json
import math
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any, Literal, NoReturn
from urllib.parse import unquote

from zoo.sampling.grammar import matches_pattern

Types = frozenset[type]
TextUse = Literal["only", "also", "never"]  # whether a parameter takes free text

_ANY: Types = frozenset({str, int, float, bool, list, dict, type(None)})
# Schemas that are written by hand often use Python's names.
_TYPES_BY_NAME: dict[str, set[type]] = {
    "string": {str}, "str": {str}, "integer": {int}, "int": {int}, "number": {int, float}, "float": {int, float},
    "boolean": {bool}, "bool": {bool}, "array": {list}, "list": {list}, "tuple": {list},
    "object": {dict}, "dict": {dict}, "null": {type(None)}, "any": set(_ANY),
}  # fmt: skip
# In a schema with no "type", these keywords show which one its author had in mind.
_IMPLYING_KEYWORDS = {
    "string": {"pattern", "minLength", "maxLength", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems"},
    "object": {"properties", "additionalProperties"},
}
_SOURCES_OF_TYPES = {"$ref", "allOf", "anyOf", "oneOf", "enum", "const"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class ToolSchema:
    """The parameters of one tool. The schema comes from a client, so any part of it may be malformed."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._objects = list(self._object_schemas())

    def provides_for(self, name: str) -> bool:
        return bool(self._schemas_of(name))

    def expects(self, name: str) -> bool:
        """Whether the schema provides for this parameter, or names none at all."""
        return self.provides_for(name) or not any(_section(part, "properties") for part in self._objects)

    def read_xml_value(self, name: str, text: str) -> Any:
        """Returns the value that a parameter's text stands for, or the text if it is nothing that the schema allows."""
        types = self._types_of(name, text)
        if types is not None and str not in types:
            return _convert(text, types)
        # A string would fit too, so only what is spelled as a template spells another type is taken for one.
        spelling = text.strip()
        try:
            value = parse_json(spelling.lower() if spelling in ("True", "False") else spelling)
        except _UNREADABLE:
            return None if spelling == "None" and type(None) in (types or ()) else text
        if isinstance(value, (list, dict)):
            return value if type(value) in (types or _ANY) else text
        if value is None:
            return None if type(None) in (types or ()) else text
        return value if types == _ANY and not isinstance(value, str) and json.dumps(value) == text.lower() else text

    def read_json_value(self, name: str, value: Any) -> Any:
        """Returns a JSON value as it is, except that a string is parsed where the schema allows no string."""
        types = self._types_of(name, value) if isinstance(value, str) else None
        return value if types is None or str in types else _convert(value, types)

    def use_of_text(self, name: str) -> TextUse:
        types = self._types_of(name, "\0")  # No enum has that text.
        if types is not None and str not in types:
            return "never"
        return "only" if types is not None and types <= {str, type(None)} else "also"

    def _object_schemas(self) -> Iterator[Mapping[str, Any]]:
        """Yields the root, and each schema that it refers to or is combined from."""
        waiting = [self._root]
        seen = set()
        for schema in waiting:
            if isinstance(schema, Mapping) and id(schema) not in seen:
                seen.add(id(schema))
                waiting += [resolve_ref(self._root, schema), *_section(schema, "dependentSchemas").values()]
                waiting += [part for key in ("allOf", "anyOf", "oneOf", "then", "else") for part in _list(schema, key)]
                yield schema

    def _schemas_of(self, name: str) -> list[Any]:
        """Returns the schemas that name the parameter, else those whose pattern it matches, else the catch-alls."""
        sections = (_section(part, "properties") for part in self._objects)
        named = [properties[name] for properties in sections if name in properties]
        patterns = (item for part in self._objects for item in _section(part, "patternProperties").items())
        other_keys = ("additionalProperties", "unevaluatedProperties")
        catch_alls = (part.get(key) for part in self._objects for key in other_keys)
        return (
            named
            or [schema for pattern, schema in patterns if matches_pattern(str(pattern), name)]
            or [schema for schema in catch_alls if schema is True or isinstance(schema, Mapping)]
        )

    def _types_of(self, name: str, text: str) -> Types | None:
        """Returns the types that a parameter with this text may have, or None if the schema does not know it."""
        known: dict[int, Types] = {}  # Each schema is visited once, however its references branch or loop.

        def visit(schema: Any) -> Types:
            if not isinstance(schema, Mapping):
                return _ANY
            if id(schema) not in known:
                known[id(schema)] = frozenset()
                bases = [resolve_ref(self._root, schema), *_list(schema, "allOf")]
                types = _stated_types(schema, text).intersection(*map(visit, bases))
                for choices in filter(None, (_list(schema, "anyOf"), _list(schema, "oneOf"))):
                    types &= frozenset().union(*map(visit, choices))
                known[id(schema)] = types | {type(None)} if schema.get("nullable") is True else types
            return known[id(schema)]

        try:
            per_schema = list(map(visit, self._schemas_of(name)))
        except RecursionError:
            return None
        stated = [types for types in per_schema if types != _ANY]
        return frozenset().union(*(stated or per_schema)) if per_schema else None


def resolve_ref(root: Any, schema: Mapping[str, Any]) -> Any:
    """Returns what the schema's `$ref` points to within the root, or None."""
    if not isinstance(reference := schema.get("$ref"), str):
        return None
    target = root
    for step in unquote(reference.partition("#")[2]).split("/")[1:]:
        if isinstance(target, (list, tuple)):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target


def _section(schema: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return value if isinstance(value := schema.get(key), Mapping) else {}


def _list(schema: Mapping[str, Any], key: str) -> list[Any]:
    if key not in schema:
        return []
    return list(schema[key]) if isinstance(schema[key], (list, tuple)) else [schema[key]]


def _stated_types(schema: Mapping[str, Any], text: str) -> Types:
    """Returns the types that this schema's own keywords allow. An enum allows a string only if `text` is in it."""
    names = [name.lower() for name in _list(schema, "type") if isinstance(name, str)]
    names = names or [name for name, keywords in _IMPLYING_KEYWORDS.items() if keywords & schema.keys()]
    if not names and isinstance(schema.get("default"), str) and not schema.keys() & _SOURCES_OF_TYPES:
        names = ["string"]
    types = frozenset().union(*(_TYPES_BY_NAME.get(name, {str}) for name in names)) or _ANY
    values = [schema["const"]] if "const" in schema else _list(schema, "enum")
    if not values:
        return types
    if text in values:
        return frozenset({str})
    listed = {kind for kind in _ANY - {str} for value in values if type(value) is kind}
    return types & (listed | {int, float} if listed & {int, float} and (names or float in listed) else listed)


def _convert(text: str, types: Types) -> Any:
    """Parses the text, as JSON or Python, into one of these types. Failing that, returns it as it is."""
    spelling = text.strip()
    readers: list[Callable[[str], Any]] = [parse_json, _parse_python]
    for read in readers:
        try:
            value = _WORDS[spelling.lower()] if spelling.lower() in _WORDS else read(spelling)
            if isinstance(value, float) and float not in types and value.is_integer():
                exact = Decimal(spelling)
                value = int(exact) if exact == int(exact) else value
        except (*_UNREADABLE, ArithmeticError):
            continue
        if type(value) in types:
            return value
    return text


def _parse_python(text: str) -> Any:
    value = ast.literal_eval(text)
    if isinstance(value, tuple) and not text.startswith("("):  # Python would read 1,000 as the pair (1, 0).
        raise ValueError(f"{text} has no brackets")
    return parse_json(json.dumps(value))


def parse_json(text: str) -> Any:
    """Parses JSON, allowing raw line breaks. Raises ValueError also for what could not be sent on as written."""
    value = json.loads(
        text, strict=False, parse_constant=_refuse_number, parse_float=_finite, object_pairs_hook=mapping_of
    )
    json.dumps(value, ensure_ascii=False).encode()  # This fails on half of a surrogate pair.
    return value


def mapping_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the pairs as a dict. Raises ValueError if a key has two values, since one of them would be lost."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs) and any(mapping[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return mapping


def _refuse_number(text: str) -> NoReturn:
    raise ValueError(f"{text} is no JSON number")


def _finite(number: str) -> float:
    return float(number) if math.isfinite(float(number)) else _refuse_number(number)
