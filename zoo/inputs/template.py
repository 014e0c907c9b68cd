"""The checkpoint's own chat template, run in Jinja's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import jinja2
import jinja2.ext
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from zoo.errors import CheckpointError, InputError
from zoo.fields import Fields, Folder, read_text

THINK, END_THINK = "<think>", "</think>"


def named_tokens(settings: Fields) -> dict[str, str]:
    """`eos_token` and its like from tokenizer_config.json, where each is a string or an object."""
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.values.items()}
    return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokens: Mapping[str, str]

    @classmethod
    def read(cls, folder: Folder, settings: Fields) -> Self | None:
        """From chat_template.jinja, chat_template.json or tokenizer_config.json: the first that has one."""
        source: Any
        if (folder / "chat_template.jinja").exists():
            source = read_text(folder / "chat_template.jinja")
        else:
            homes = (Fields.read(folder / "chat_template.json", optional=True), settings)
            source = next((home.values["chat_template"] for home in homes if "chat_template" in home), None)
        if isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next((entry.get("template") for entry in named), None)
        return cls(source, named_tokens(settings)) if isinstance(source, str) and source.strip() else None

    @property
    def can_think(self) -> bool:
        return THINK in self.source or "enable_thinking" in self.source

    def render(
        self, messages: Sequence[Any], tools: Sequence[Any] | None, thinking: bool | None, add_generation_prompt: bool
    ) -> str:
        if thinking and not self.can_think:
            raise InputError("thinking=True needs a model that thinks, and this one's chat template does not")
        if tools and "tools" not in self.source:
            raise InputError("this model's chat template has no place for tools")
        switch = {} if thinking is None else {"enable_thinking": thinking}
        template = _compile(self.source)
        try:
            text = template.render(
                **self.tokens, **switch, messages=messages, tools=tools, add_generation_prompt=add_generation_prompt
            )
        except jinja2.exceptions.SecurityError as error:
            raise CheckpointError(f"the chat template tried to leave its sandbox: {error}") from error
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise InputError(f"the chat template rejects these messages: {error}") from error
        if thinking is False and add_generation_prompt and text.endswith(f"{THINK}\n"):  # A template with no switch.
            text += f"\n{END_THINK}\n\n"
        return text


class _GenerationTag(jinja2.ext.Extension):
    """Fine-tuning tools mark the assistant's text with `{% generation %}`. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML.
    environment.globals.update(
        raise_exception=_reject, strftime_now=lambda form: datetime.datetime.now().strftime(form)
    )
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise CheckpointError(
            f"line {error.lineno} of the chat template is not valid Jinja: {error.message}"
        ) from error
