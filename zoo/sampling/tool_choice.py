"""Which of the offered tools a reply may call, and whether it has to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from zoo.errors import InputError, suggestion

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # as OpenAI, Anthropic and MCP call it
_FORMS = '"auto", "none", "required", {"type": "function", "function": {"name": ...}} or an "allowed_tools" mapping'


@dataclass(frozen=True)
class Function:
    """An offered tool. Its schema comes from a client, so any part of it may be malformed."""

    name: str
    schema: Any
    strict: bool

    @classmethod
    def of(cls, tool: Mapping[str, Any]) -> Self:
        fields = tool["function"] if isinstance(tool.get("function"), Mapping) else tool
        schema: Any = next(filter(None, map(fields.get, _SCHEMA_KEYS)), {})
        return cls(str(fields.get("name")), schema, bool(fields.get("strict") or tool.get("strict")))


@dataclass(frozen=True)
class ToolChoice:
    required: bool = False
    names: tuple[str, ...] | None = None  # of the tools that may be called; None for all
    single: bool = False  # whether the reply ends with its first call

    @classmethod
    def parse(cls, choice: Any, parallel: Any, tools: Sequence[Mapping[str, Any]]) -> Self:
        """Reads `tool_choice` and `parallel_tool_calls`, as OpenAI's chat and responses write them."""
        if parallel not in (True, False):
            raise InputError(f"parallel_tool_calls must be True or False, not {parallel!r:.60}")
        kind = choice.get("type", "function") if isinstance(choice, Mapping) else None
        if choice in ("auto", "none", "required"):
            parsed = cls(choice == "required", None, not parallel)
        elif kind == "function":
            parsed = cls(True, (Function.of(choice).name,), True)
        elif kind == "allowed_tools" and _lists_tools(allowed := choice.get("allowed_tools", choice)):
            names = tuple(Function.of(tool).name for tool in allowed["tools"])
            parsed = cls(allowed.get("mode") == "required", names, not parallel)
        else:
            raise InputError(f"tool_choice must be {_FORMS}, not {choice!r:.60}")
        offered = [Function.of(tool).name for tool in tools]
        for name in parsed.names or ():
            if name not in offered:
                raise InputError(f"tool_choice must name one of tools, not {name!r:.60}{suggestion(name, offered)}")
        if parsed.required and not (offered if parsed.names is None else parsed.names):
            raise InputError("tool_choice must name one of tools, and there is none to call")
        return parsed


def _lists_tools(allowed: Any) -> bool:
    if not isinstance(allowed, Mapping) or allowed.get("mode", "auto") not in ("auto", "required"):
        return False
    return isinstance(allowed.get("tools"), list) and all(isinstance(tool, Mapping) for tool in allowed["tools"])
