"""Tools as JSON schemas. A Python function gets the schema that transformers gives it, key for key and in its order,
because the schema is printed into the prompt."""

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zoo.errors import InputError
from zoo.inputs import records

_SCALARS = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
_TYPES = {**_SCALARS, list: "array", tuple: "array", dict: "object"}
_HEADING = re.compile(r"(Args|Returns|Raises):")
_ARGUMENT = re.compile(r"([ \t]*)(\w+)(?:[ \t]*\([^()]*\))?:(.*)")  # "  name (type): what it means"
_CHOICES = re.compile(r"\(choices:(.*)\)$", re.IGNORECASE)


def read_tools(tools: Any) -> list[Mapping[str, Any]]:
    tools = records.to_plain(tools)
    if not isinstance(tools, Sequence):
        raise InputError("tools must be a list of JSON schemas or Python functions")
    return [_schema_of_tool(tool, index) for index, tool in enumerate(tools)]


def _schema_of_tool(tool: Any, index: int) -> Mapping[str, Any]:
    if callable(tool) and not inspect.ismethod(tool):
        tool = inspect.unwrap(tool)  # functools.cache, for one, makes an object of a function.
    if inspect.isfunction(tool) or inspect.ismethod(tool):
        try:
            return {"type": "function", "function": _describe_function(tool)}
        except (InputError, NameError) as error:  # A type hint in quotes may name something that is not defined.
            raise InputError(f"the tool {tool.__name__} cannot be described: {error}") from error
    if not records.is_record(tool):
        raise InputError(f"tools must be JSON schemas or Python functions, and tool {index} is {tool!r:.60}")
    schema = records.to_plain_deep(tool)
    if not isinstance(tool, Mapping):  # An object has None in the fields that were not set.
        schema = {key: records.without_nulls(item) if key == "function" else item for key, item in schema.items()}
        schema = records.without_nulls(schema)
    if schema.get("type") not in (None, "function") and not {"function", "name"} & schema.keys():
        raise InputError(f'tool {index} is of type {schema["type"]!r:.60}; a model can call only a "function"')
    return schema


def _describe_function(function: Callable[..., Any]) -> dict[str, Any]:
    if not (docstring := inspect.getdoc(function)):
        raise InputError("it has no docstring")
    description, *rest = _HEADING.split(docstring)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    hints = typing.get_type_hints(function)
    descriptions = _argument_descriptions(sections.get("Args", ""))

    properties = {}
    required = []
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if position == 0 and name in ("self", "cls") and name not in hints:
            continue
        if name not in hints:
            raise InputError(f"{name} has no type hint")
        if name not in descriptions:
            raise InputError(f'its docstring has no line "{name}: ..." under "Args:"')
        properties[name] = _schema_of_type(hints[name]) | _schema_of_description(descriptions[name])
        if parameter.default is parameter.empty:
            required.append(name)
    parameters = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    result = {"name": function.__name__, "description": description.strip(), "parameters": parameters}

    if "return" not in hints:
        return result
    try:
        returned = _schema_of_type(hints["return"])
    except InputError:
        return result  # The model never writes the result, so it can call the function without knowing that type.
    return_description = {"description": sections["Returns"].strip()} if "Returns" in sections else {}
    return result | {"return": returned | return_description}


def _argument_descriptions(section: str) -> dict[str, str]:
    """Parses an "Args:" section. A line indented further than the argument before it continues that argument."""
    descriptions: dict[str, str] = {}
    name, indent = None, 0
    for line in section.splitlines():
        match = _ARGUMENT.fullmatch(line)
        if match and (name is None or len(match[1]) <= indent):
            name, indent = match[2], len(match[1])
            descriptions[name] = match[3].strip()
        elif name is not None:
            descriptions[name] = f"{descriptions[name]} {line.strip()}".strip()
    return descriptions


def _schema_of_description(description: str) -> dict[str, Any]:
    """Returns an argument's description, and an enum if that ends as in `(choices: ["tea", "coffee"])`."""
    if not (match := _CHOICES.search(description)):
        return {"description": description}
    try:
        choices = [choice.strip() if isinstance(choice, str) else choice for choice in json.loads(match[1])]
    except (ValueError, TypeError) as error:
        raise InputError(f"{match[0]} must hold a JSON list") from error
    return {"enum": choices, "description": description[: match.start()].strip()}


def _schema_of_type(hint: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin is typing.Literal:
        return _schema_of_values(arguments)
    if isinstance(hint, type) and issubclass(hint, enum.Enum):
        return _schema_of_values([member.value for member in hint])
    if origin in (typing.Union, types.UnionType):
        return _schema_of_union(arguments)
    if not isinstance(origin, type) or origin not in _TYPES:
        raise InputError(f"JSON has no type for {hint!r}; use plain types, or write the tool's schema yourself")
    schema: dict[str, Any] = {"type": _TYPES[origin]}
    if arguments and (origin is list or arguments[-1] is ...):
        schema["items"] = _schema_of_type(arguments[0])
    elif arguments and origin is tuple:
        schema["prefixItems"] = list(map(_schema_of_type, arguments))
    elif len(arguments) == 2:
        schema["additionalProperties"] = _schema_of_type(arguments[1])
    return schema


def _schema_of_values(values: Sequence[Any]) -> dict[str, Any]:
    if not values or not all(type(value) in _SCALARS for value in values):
        raise InputError(f"the allowed values {list(values)!r:.60} must be strings, numbers, booleans or None")
    return {"type": _one_or_list([_SCALARS[type(value)] for value in values]), "enum": list(values)}


def _schema_of_union(members: Sequence[Any]) -> dict[str, Any]:
    schemas = [_schema_of_type(member) for member in members if member is not type(None)]
    nullable = {"nullable": True} if len(schemas) < len(members) else {}
    if len(schemas) == 1:
        return schemas[0] | nullable
    if all(list(schema) == ["type"] for schema in schemas):
        return {"type": _one_or_list(sorted(schema["type"] for schema in schemas)), **nullable}
    return {"anyOf": schemas, **nullable}


def _one_or_list(names: Sequence[str]) -> str | list[str]:
    distinct = list(dict.fromkeys(names))
    return distinct[0] if len(distinct) == 1 else distinct
