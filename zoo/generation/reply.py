"""What generation returns."""

from dataclasses import dataclass
from typing import Any, Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Reply:
    """A finished reply."""

    text: str  # the answer, without the thinking
    reasoning: str  # the thinking, or ""
    tokens: list[int]  # every generated id, the one that ended the reply included
    finish_reason: FinishReason
    prompt_tokens: int

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to a conversation."""
        thought = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.text, **thought}

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Piece:
    """What one step adds to a reply. Both texts are empty while a character or a possible stop string is incomplete."""

    text: str = ""
    reasoning: str = ""
    reply: Reply | None = None  # on the last piece
