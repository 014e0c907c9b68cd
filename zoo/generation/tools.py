"""Tool calls in an answer, as Qwen3 writes them (JSON) and as Qwen3.5 does (XML). What does not parse stays text."""

import ast
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from zoo.generation.reply import ToolCall
from zoo.generation.text import certain_length

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
# A value ends at the closing tag that the next parameter or the end follows, so it may hold such tags itself.
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
_KINDS: dict[str, tuple[type, ...]] = {
    "integer": (int,), "number": (int, float), "boolean": (bool,),
    "array": (list,), "object": (dict,), "null": (type(None),),
}  # fmt: skip


class CallScanner:
    """Takes the calls out of text as it arrives, with the white space around them."""

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        functions = (_section(tool, "function") or tool for tool in tools)
        self._schemas = {str(own.get("name")): _section(own, "parameters") for own in functions}
        self._held, self._after_call = "", False

    def add(self, text: str, last: bool, cut_off: bool) -> tuple[str, list[ToolCall]]:
        """A last call may lack its closing tag, unless the reply was `cut_off`."""
        self._held += text
        shown, calls = "", list[ToolCall]()
        while (start := self._held.find(OPEN)) >= 0:
            before, body = self._held[:start], self._held[start + len(OPEN) :]
            ends = [match.span() for match in re.finditer(CLOSE, body)] + [(len(body),) * 2] * (last and not cut_off)
            call, end = next(((own, end) for stop, end in ends if (own := self._parse(body[:stop].strip()))), (None, 0))
            if call is None and not last:  # A closing tag may stand inside an argument, so a later one may yet fit.
                self._held = self._held[len(before.rstrip()) :]
                return shown + self._show(before.rstrip()), calls
            if call is None:
                shown, self._held = shown + self._show(before + OPEN), body
            else:
                shown, self._held, self._after_call = shown + self._show(before.rstrip()), body[end:], True
                calls.append(call)
        certain = self._held if last else self._held[: certain_length(self._held, [OPEN])].rstrip()
        self._held = self._held[len(certain) :]
        return shown + self._show(certain), calls

    def _show(self, text: str) -> str:
        if self._after_call and not text.strip():
            return ""
        self._after_call = False
        return text

    def _parse(self, body: str) -> ToolCall | None:
        if function := _FUNCTION.fullmatch(body):
            name, rest, arguments, place = function[1].strip(), function[2].rstrip(), {}, 0
            schema = self._schemas.get(name, {})
            while place < len(rest):
                if not (parameter := _PARAMETER.match(rest, place)):
                    return None
                key, place = parameter[1].strip(), parameter.end()
                arguments[key] = _typed(parameter[2], _types(_section(_section(schema, "properties"), key), schema))
            return ToolCall(name, arguments)
        try:
            call = _json(body)
            given = call.get("arguments", call.get("parameters")) or {}
            given = _json(given) if isinstance(given, str) else given
        except (ValueError, AttributeError, RecursionError):
            return None
        return ToolCall(call["name"], given) if isinstance(call.get("name"), str) and isinstance(given, dict) else None


def _section(schema: Any, key: str) -> Mapping[str, Any]:
    value = schema.get(key) if isinstance(schema, Mapping) else None
    return value if isinstance(value, Mapping) else {}


def _not_json(text: str) -> NoReturn:
    raise ValueError(f"{text} is no JSON number")


def _json(text: str) -> Any:
    def finite(number: str) -> float:
        return float(number) if math.isfinite(float(number)) else _not_json(number)

    value = json.loads(text, strict=False, parse_constant=_not_json, parse_float=finite)
    json.dumps(value, ensure_ascii=False).encode()  # Half of a surrogate pair could not be sent on.
    return value


def _types(schema: Any, root: Mapping[str, Any], depth: int = 8) -> set[str]:
    """The JSON types that a parameter may have."""
    if not isinstance(schema, Mapping) or not depth:
        return set()
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for key in reference.split("/")[1:]:
            target = _section(target, key)
        return _types(target, root, depth - 1)

    def listed(key: str) -> list[Any]:
        return schema[key] if isinstance(schema.get(key), list) else [schema[key]] if key in schema else []

    found = {kind for kind in listed("type") if isinstance(kind, str)}
    for value in listed("enum") + listed("const"):
        found.add(next((name for name, kinds in _KINDS.items() if type(value) in kinds), "string"))
    return found.union(*(_types(own, root, depth - 1) for key in ("anyOf", "oneOf", "allOf") for own in listed(key)))


def _typed(text: str, types: set[str]) -> Any:
    """XML has only text. It stays so where the schema allows a string, says nothing, or cannot be met."""
    for parse in (_json, lambda own: _json(json.dumps(ast.literal_eval(own)))):  # Templates write True and None.
        try:
            value = parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if "integer" in types and isinstance(value, float) and value.is_integer() and "number" not in types:
            value = int(value)
        allowed = types & {"null"} if "string" in types else types
        if any(type(value) in _KINDS.get(kind, ()) for kind in allowed):
            return value
    return text
