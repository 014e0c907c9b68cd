"""The checkpoint's own chat template, run in Jinja's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from zoo.errors import CheckpointError, InputError
from zoo.fields import Fields, Folder, read_text
from zoo.inputs.warn import warn

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokens: Mapping[str, str]  # `eos_token` and its like

    @property
    def variables(self) -> frozenset[str]:
        """The names of the variables that the template takes from its caller."""
        return _compile(self.source).variables

    @property
    def keys(self) -> frozenset[str]:
        """The keys that the template may look up in a message, which are all that it looks up in any object."""
        return _compile(self.source).keys

    @property
    def writes_xml_calls(self) -> bool:
        """Whether tool calls have Qwen3.5's form, and not JSON."""
        return "<function=" in self.source

    @property
    def can_think(self) -> bool:
        return THINK in self.source or "enable_thinking" in self.source

    def render(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None,
        thinking: bool | None,
        add_generation_prompt: bool,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if thinking and not self.can_think:
            raise InputError("thinking=True needs a model that thinks, and this one's chat template does not")
        if tools and "tools" not in self.variables:
            raise InputError("this model's chat template has no place for tools")
        switch = {} if thinking is None else {"enable_thinking": thinking}
        conversation = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        template = _compile(self.source).template
        try:
            text = template.render({"documents": None, **self.tokens, **(variables or {}), **switch, **conversation})
        except jinja2.exceptions.SecurityError as error:
            raise CheckpointError(f"the chat template tried to leave its sandbox: {error}") from error
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise InputError(f"the chat template rejects these messages: {error}") from error
        if thinking is False and add_generation_prompt and text.endswith(f"{THINK}\n"):  # A template with no switch.
            text += f"\n{END_THINK}\n\n"
        return text


def read_templates(folder: Folder, settings: Fields, tokens: Mapping[str, str]) -> dict[str, ChatTemplate]:
    """Returns the templates by name; a single one is called "default". A .jinja file overrides either JSON file."""
    files = {path.stem: path for path in sorted((folder / "additional_chat_templates").glob("*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    sources = {} if "default" in files else _sources_in_json(folder, settings)
    sources |= {name: read_text(path) for name, path in files.items()}
    if "default" in files and not sources["default"].strip():
        warn(f"{default} is empty, so the model has no chat template; restore or delete it")
    return {name: ChatTemplate(source, tokens) for name, source in sources.items() if source.strip()}


def _sources_in_json(folder: Folder, settings: Fields) -> dict[str, str]:
    separate = Fields.read(folder / "chat_template.json", optional=True)
    fields = separate if "chat_template" in separate else settings
    sources = fields.values.get("chat_template") or {}
    if isinstance(sources, str):
        sources = {"default": sources}
    elif isinstance(sources, list) and all(isinstance(entry, dict) for entry in sources):
        sources = {entry.get("name"): entry.get("template") for entry in sources}
    if not isinstance(sources, dict) or not all(isinstance(text, str) for text in (*sources, *sources.values())):
        raise CheckpointError(f'"chat_template" in {fields.where} must be a template, or a list of named ones')
    return sources


class _GenerationTag(jinja2.ext.Extension):
    """Fine-tuning tools mark the assistant's text with `{% generation %}`. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@dataclass(frozen=True)
class _Compiled:
    template: jinja2.Template
    variables: frozenset[str]
    keys: frozenset[str]


def _looked_up_keys(tree: jinja2.nodes.Template) -> set[str]:
    """Returns the keys in `x.key`, `x["key"]`, `x.get("key")` and `x | selectattr("key")`."""
    nodes = jinja2.nodes
    constants = [node.arg for node in tree.find_all(nodes.Getitem)]
    constants += [node.args[0] for node in tree.find_all(nodes.Filter) if node.args]
    calls = [node for node in tree.find_all(nodes.Call) if node.args]
    constants += [call.args[0] for call in calls if getattr(call.node, "attr", "") == "get"]
    keys = {node.value for node in constants if isinstance(node, nodes.Const) and isinstance(node.value, str)}
    return keys | {node.attr for node in tree.find_all(nodes.Getattr)}


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> _Compiled:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML.
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    try:
        tree = environment.parse(source)
        variables = jinja2.meta.find_undeclared_variables(tree)
        return _Compiled(environment.from_string(source), frozenset(variables), frozenset(_looked_up_keys(tree)))
    except jinja2.TemplateSyntaxError as error:
        raise CheckpointError(
            f"line {error.lineno} of the chat template is not valid Jinja: {error.message}"
        ) from error
