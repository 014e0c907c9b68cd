"""A conversation as text, with nothing of it left out.

A template may pass over a role, a part or a tool call without a word, and its source does not tell. So the
conversation is rendered a second time with a numbered tag on each of these, and every tag has to come out.
"""

import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zoo.errors import InputError
from zoo.inputs.messages import REASONING_KEYS, Message
from zoo.inputs.template import ChatTemplate
from zoo.inputs.warn import warn

# The markers are digits, so that no template filter for case or escaping changes them.
_TAG = str(uuid.uuid4().int)
_CUT = str(uuid.uuid4().int)


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]  # normalised
    tools: Sequence[Mapping[str, Any]] | None
    thinking: bool | None
    add_generation_prompt: bool
    continued_key: str | None  # for continue_final_message: the key of the last message where the text stops
    variables: Mapping[str, Any]

    def render(self, template: ChatTemplate) -> str:
        """Renders the conversation. If the template rejects or drops later system messages, they join the first."""
        try:
            return self._render_checked(template, join_system=False)
        except InputError:
            if not any(message["role"] == "system" for message in self.messages[1:]):
                raise
            return self._render_checked(template, join_system=True)

    def _render_checked(self, template: ChatTemplate, join_system: bool) -> str:
        text = self._render(template, self.messages, self.tools, join_system)
        if "messages" not in template.variables:
            warn("the chat template reads no messages, so every prompt becomes the same text")
            return text
        tags = _Tags()
        messages = [tags.tag_message(message, f"message {index}") for index, message in enumerate(self.messages)]
        tools = self.tools and [tags.tag_tool(tool, f"tool {index}") for index, tool in enumerate(self.tools)]
        if lost := tags.missing_from(self._render(template, messages, tools, join_system)):
            cause = "with continue_final_message, the" if self.continued_key else "this model's"
            raise InputError(f"{cause} chat template would leave out {lost[0]}")
        return text

    def _render(self, template: ChatTemplate, messages: Sequence[Message], tools: Any, join_system: bool) -> str:
        if self.continued_key:
            messages = [*messages[:-1], _with_cut_mark(messages[-1], self.continued_key)]
        if join_system:
            messages = _with_one_system_message(messages)
        try:
            text = template.render(messages, tools, self.thinking, self.add_generation_prompt, self.variables)
        except InputError as error:
            raise InputError(f"{error}{_hint_on_arguments(self.messages)}") from error
        if not self.continued_key:
            return text
        before, cut, after = text.rpartition(_CUT)
        if not cut:
            raise InputError(f"the chat template drops the last message's {self.continued_key}, so it cannot continue")
        return before if after.startswith(" ") else before.rstrip()


def _with_cut_mark(message: Message, key: str) -> Message:
    """Appends a mark to `message[key]`. The space after the mark shows whether the template trims that value."""
    value = message.get(key)
    mark = f"{_CUT} "
    if isinstance(value, str):
        return {**message, **dict.fromkeys(REASONING_KEYS if key in REASONING_KEYS else [key], value + mark)}
    if not value or "text" not in value[-1]:
        raise InputError(f'continue_final_message needs a last message whose "{key}" ends with text')
    return {**message, key: [*value[:-1], {**value[-1], "text": value[-1]["text"] + mark}]}


def _with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    system = [message for message in messages if message["role"] == "system"]
    joined = {**system[0], "content": "\n\n".join(message["content"] for message in system if message["content"])}
    return [joined, *(message for message in messages if message["role"] != "system")]


def _hint_on_arguments(messages: Sequence[Message]) -> str:
    """Returns a hint for a tool call whose arguments are not an object, which Jinja's own error does not explain."""
    for index, message in enumerate(messages):
        for function in (call["function"] for call in message.get("tool_calls", ())):
            if not isinstance(function["arguments"], Mapping):
                return f" (the arguments of {function['name']:.60} in message {index} are not JSON, or not an object)"
    return ""


class _Tags:
    """Makes copies in which everything that must reach the prompt carries a tag."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def _new_tag(self, name: str) -> str:
        self._names.append(name)
        return f"{_TAG}{len(self._names) - 1:09}"

    def missing_from(self, text: str) -> list[str]:
        rendered = set(map(int, re.findall(rf"{_TAG}(\d{{9}})", text)))
        return [name for number, name in enumerate(self._names) if number not in rendered]

    def tag_message(self, message: Message, where: str) -> Message:
        """Returns a tagged copy. Reasoning gets no tag, because templates drop that of earlier turns on purpose."""
        content = message["content"]
        name = f"the text of {where} ({message['role']})"
        if isinstance(content, str):
            content = self._tag_text(content, name)
        else:
            content = [
                {**part, "text": self._tag_text(part["text"], name)} if "text" in part else part for part in content
            ]
        calls = [self._tag_call(call, where) for call in message.get("tool_calls", ())]
        return {**message, "content": content} | ({"tool_calls": calls} if calls else {})

    def _tag_text(self, text: str, name: str) -> str:
        return text + self._new_tag(name) if text.strip() else text

    def _tag_call(self, call: Mapping[str, Any], where: str) -> Mapping[str, Any]:
        function = call["function"]
        name = f"the call of {function['name']:.60} in {where}"
        tagged = {"name": function["name"] + self._new_tag(name)}
        if arguments := function["arguments"]:
            tag = self._new_tag(f"the arguments of {name}")
            tagged["arguments"] = {**arguments, tag: tag} if isinstance(arguments, Mapping) else f"{arguments}{tag}"
        flat = {key: value for key, value in tagged.items() if key in call}  # A call may also have them at its top.
        return {**call, **flat, "function": function | tagged}

    def tag_tool(self, tool: Mapping[str, Any], where: str) -> Mapping[str, Any]:
        if isinstance(function := tool.get("function"), Mapping):
            return {**tool, "function": self.tag_tool(function, where)}
        return {**tool, "name": self._tag_text(tool["name"], where)} if isinstance(tool.get("name"), str) else tool
