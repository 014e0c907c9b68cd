"""Which tokens of a rendered conversation are the assistant's.

Templates do not mark them, and render a turn differently once another follows it, so they are found in the ids of the
one whole render: from each header of an assistant's turn through the token that ends the turn. Text in a message can
hold neither, since it never becomes a control token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from zoo.errors import CheckpointError
from zoo.inputs.rows import IGNORED
from zoo.inputs.template import THINK, ChatTemplate
from zoo.inputs.vocabulary import Vocabulary

_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "zoo-answer"}


@dataclass(frozen=True)
class TurnMarks:
    header: list[int]  # without its last white space, which may join the text that follows in one token
    skipped: int  # tokens of the whole header
    end: int

    @classmethod
    def of(cls, template: ChatTemplate, vocabulary: Vocabulary) -> Self:
        closed, opened = (template.render([_QUESTION], None, None, prompt) for prompt in (False, True))
        header = opened[len(closed) :].partition(THINK)[0]
        after = template.render([_QUESTION, _ANSWER], None, None, False).partition(_ANSWER["content"])[2]
        ends = [token for token in vocabulary.encode(after) if token in vocabulary.control_ids]
        ids = vocabulary.encode(header.rstrip())
        if not (opened.startswith(closed) and ends and vocabulary.control_ids & set(ids)):
            raise CheckpointError(
                "this chat template does not open and close the assistant's turns with control tokens, "
                "so labels=True cannot find them; make the labels yourself"
            )
        return cls(ids, len(vocabulary.encode(header)), ends[0])

    def labels(self, ids: Sequence[int], turns: int) -> list[int]:
        labels, index, found = [IGNORED] * len(ids), 0, 0
        while index < len(ids):
            if ids[index : index + len(self.header)] == self.header and self.end in ids[index + self.skipped :]:
                start, found = index + self.skipped, found + 1
                index = ids.index(self.end, start)
                labels[start : index + 1] = ids[start : index + 1]
            index += 1
        if found != turns:
            raise CheckpointError(f"the chat template rendered {found} turns for {turns} messages of the assistant")
        return labels
