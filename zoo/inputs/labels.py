"""Which tokens of a rendered conversation are the assistant's.

Templates do not mark them, and render a turn differently once another follows it, so they are found in the ids of the
one whole render: from each header of an assistant's turn through the token that ends the turn. Text in a message can
hold neither, since it never becomes a token that frames a turn.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from zoo.errors import CheckpointError, InputError
from zoo.inputs.conversation import Conversation
from zoo.inputs.messages import Message
from zoo.inputs.rows import IGNORED
from zoo.inputs.template import THINK, ChatTemplate
from zoo.inputs.vocabulary import Vocabulary
from zoo.inputs.warn import warn

LOSS_KEYS = ("loss", "weight")  # as ms-swift and OpenAI call the switch on a turn
_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "zoo-answer"}


def trained_turns(messages: Sequence[Message]) -> list[bool]:
    """Returns, for each message of the assistant, whether it is in the loss."""
    turns = []
    for index, message in enumerate(messages):
        switches = {key: message[key] for key in LOSS_KEYS if key in message}
        for key, value in switches.items():
            if not isinstance(value, (int, float)) or value not in (0, 1):
                raise InputError(
                    f'"{key}" in message {index} is {value!r:.60}; a turn is in the loss or not, so give 1 or 0, '
                    "or true or false"
                )
            if value and message["role"] != "assistant":
                warn(f'"{key}" does nothing outside the assistant\'s turns, which alone are trained')
        if message["role"] == "assistant":
            turns.append(all(switches.values()))
    if not turns:
        raise InputError("labels=True needs a message of the assistant; to train on plain text, add raw=True")
    return turns


@dataclass(frozen=True)
class TurnMarks:
    header: list[int]  # without its last white space, which may join the text that follows in one token
    header_length: int  # in tokens, with that white space
    end_id: int

    @classmethod
    def from_template(cls, template: ChatTemplate, conversation: Conversation, vocabulary: Vocabulary) -> Self:
        """Finds the marks by rendering short samples with the variables and tools of `conversation`."""

        def render(messages: Sequence[Message], add_generation_prompt: bool) -> str:
            return template.render(messages, conversation.tools, None, add_generation_prompt, conversation.variables)

        closed = render([_QUESTION], False)
        opened = render([_QUESTION], True)
        before, _, after = render([_QUESTION, _ANSWER], False).partition(_ANSWER["content"])
        header = opened[len(closed) :].partition(THINK)[0]
        # A prompt may go on to begin the answer, as with <think>, where a finished turn has that in its content.
        if before.startswith(closed) and header.startswith(finished := before[len(closed) :].partition(THINK)[0]):
            header = finished
        ends = [token for token in vocabulary.encode(after) if token in vocabulary.control_ids]
        ids = vocabulary.encode(header.rstrip())
        if not (opened.startswith(closed) and ends and vocabulary.control_ids & set(ids)):
            raise CheckpointError(
                "this chat template does not open and close the assistant's turns with control tokens, "
                "so labels=True cannot find them; make the labels yourself"
            )
        return cls(ids, len(vocabulary.encode(header)), ends[0])

    def labels(self, ids: Sequence[int], trained: Sequence[bool]) -> list[int]:
        """Returns `ids` with IGNORED outside the assistant's turns, and in those for which `trained` is false."""
        spans = []
        index = 0
        while index < len(ids):
            if (
                ids[index : index + len(self.header)] == self.header
                and self.end_id in ids[index + self.header_length :]
            ):
                start = index + self.header_length
                index = ids.index(self.end_id, start)
                spans.append(slice(start, index + 1))
            index += 1
        if len(spans) != len(trained):
            raise CheckpointError(
                f"the chat template rendered {len(spans)} turns for {len(trained)} messages of the assistant"
            )
        labels = [IGNORED] * len(ids)
        for span in itertools.compress(spans, trained):
            labels[span] = ids[span]
        return labels
