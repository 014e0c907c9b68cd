"""Which tokens stay text when a message spells them out.

What users, tools and the system say never becomes a special token. The assistant's words may, since a model has to be
trained on `<|box_start|>` as it will write it. Only the tokens that frame turns and pictures stay text there too.
"""

import contextlib
from collections.abc import Collection
from typing import Any

from zoo.errors import CheckpointError, InputError
from zoo.fields import Fields
from zoo.inputs.messages import Message
from zoo.inputs.template import END_THINK, THINK, ChatTemplate
from zoo.inputs.vocabulary import TextGuard, Vocabulary

# Templates differ in the roles and orders that they accept, so each is shown several conversations.
_SAMPLE_ROLES = (
    ("user", "assistant", "user"),
    ("system", "user", "assistant", "user"),
    ("system", "user", "assistant", "tool"),
)


class ControlTokens:
    def __init__(
        self, vocabulary: Vocabulary, templates: Collection[ChatTemplate], settings: Fields, reserved: Collection[int]
    ) -> None:
        """`settings` is tokenizer_config.json. `reserved` has the ids of BOS, EOS and the pictures' placeholders."""
        added = vocabulary.added_tokens
        special = {added[token] for token in vocabulary.control_ids}
        samples = [text for template in templates for text in _turn_framing(template)]
        framing = {token for token in special if not samples or any(token in text for text in samples)}
        framing -= {THINK, END_THINK}  # These are within a turn, and templates look for them in its content.
        framing |= {token for index, token in added.items() if index in reserved or index in vocabulary.frame_ids}
        self._assistant_guard = TextGuard(framing)
        self._other_roles_guard = TextGuard(special | framing | _sanitised_tokens(settings, added.values(), templates))

    def as_text(self, value: Any) -> Any:
        """Returns a copy of a user's, tool's or system's text, guarded for `Vocabulary.encode_rendered`."""
        return self._other_roles_guard.apply(value)

    def in_message(self, message: Message) -> Message:
        return self._assistant_guard.apply(message) if message["role"] == "assistant" else self.as_text(message)


def _turn_framing(template: ChatTemplate) -> list[str]:
    """Returns what the template writes around turns: its first line, and all that follows the user's words.

    Between those two it may write instructions of its own, which can mention any token.
    """
    texts = {}
    for roles in _SAMPLE_ROLES:
        messages = [{"role": role, "content": f"zoo-{role}"} for role in roles]
        with contextlib.suppress(InputError, CheckpointError):  # A real prompt will raise it, if it matters.
            before, _, after = template.render(messages, None, None, False).partition("zoo-user")
            texts[roles] = before.lstrip().partition("\n")[0] + after
    return [text for roles, text in texts.items() if "system" in roles] or list(texts.values())


def _sanitised_tokens(settings: Fields, added: Collection[str], templates: Collection[ChatTemplate]) -> set[str]:
    """Returns the ordinary added tokens, such as `<tool_call>`, that the checkpoint wants treated as special."""
    if not settings.flag("sanitize_control_tokens", False):
        return set()
    if "chat_control_tokens" not in settings:
        return {token for token in added if token.strip() and any(token in chat.source for chat in templates)}
    if not isinstance(listed := settings.values["chat_control_tokens"], list):
        settings.refuse("chat_control_tokens", "a list of tokens")
    return {token for token in added if token in listed}
