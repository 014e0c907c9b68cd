"""Tokens to text as they arrive. Nothing is released that a later token could take back."""

from collections.abc import Sequence

from zoo.inputs.template import END_THINK, THINK
from zoo.inputs.vocabulary import Vocabulary


class Detokenizer:
    """Holds tokens back until their bytes make whole characters."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._context: list[int] = []  # Some tokenizers drop the space before the first token that they decode.
        self._pending: list[int] = []

    def add(self, tokens: Sequence[int], last: bool) -> str:
        self._pending += tokens
        before, after = (
            self._vocabulary.decode(ids, skip_special_tokens=False)
            for ids in (self._context, self._context + self._pending)
        )
        if after.endswith("\N{REPLACEMENT CHARACTER}") and not last:
            return ""
        self._context, self._pending = self._pending or self._context, []
        return after[len(before) :]


def opens_thinking(prompt: Sequence[int], vocabulary: Vocabulary) -> bool:
    """Whether the prompt ends inside a thinking block: one that it has just opened, or that begins its last turn."""
    start = next((index for index in reversed(range(len(prompt))) if prompt[index] in vocabulary.control_ids), 0)
    turn = vocabulary.decode(prompt[start:], skip_special_tokens=True)
    return turn.rstrip().endswith(THINK) or (turn.startswith(f"assistant\n{THINK}") and END_THINK not in turn)


def certain_length(text: str, markers: Sequence[str]) -> int:
    """Returns how much of `text` cannot be the beginning of a marker."""
    earliest = max(0, len(text) - max(map(len, markers), default=0))
    starts = (start for start in range(earliest, len(text)) if any(mark.startswith(text[start:]) for mark in markers))
    return next(starts, len(text))


class ThinkingSplitter:
    """Sorts text into reasoning and answer. The block must come first, and the newlines around its tags are dropped."""

    def __init__(self, already_open: bool, continued: bool = False) -> None:
        """`continued` says that the prompt ends in the middle of a text, where newlines count."""
        self._state = "reasoning" if already_open else "undecided"
        self._held = ""
        self._after_tag = already_open and not continued

    @property
    def answering(self) -> bool:
        """Whether the thinking is over, or there was none."""
        return self._state == "answer"

    @property
    def thinking(self) -> bool:
        return self._state == "reasoning"

    def add(self, text: str, last: bool) -> tuple[str, str]:
        self._held += text
        reasoning = ""
        if self._state == "undecided":
            start = self._held.lstrip()
            if start.startswith(THINK):
                self._state, self._held, self._after_tag = "reasoning", start[len(THINK) :], True
            elif last or not THINK.startswith(start):
                self._state = "answer"
        if self._state == "reasoning":
            self._drop_newlines_after_tag()
            thought, tag, rest = self._held.partition(END_THINK)
            reasoning = (thought if tag or last else thought[: certain_length(thought, [END_THINK])]).rstrip("\n")
            self._held = self._held[len(reasoning) :]
            if tag:
                self._state, self._held, self._after_tag = "answer", rest, True
        if self._state != "answer":
            return reasoning, ""
        self._drop_newlines_after_tag()
        answer, self._held = self._held, ""
        return reasoning, answer

    def _drop_newlines_after_tag(self) -> None:
        if self._after_tag:
            self._held = self._held.lstrip("\n")
            self._after_tag = not self._held


class StopScanner:
    """Passes text on up to the first stop string to be completed."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        return self.found is not None

    @property
    def withheld(self) -> int:
        """The number of characters at the end that were not passed on."""
        return len(self._held)

    def add(self, text: str, last: bool) -> str:
        text = self._held + text
        if matches := [(text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text]:
            end, start = min(matches)
            self.found, self._held = text[start:end], text[start:]
            return text[:start]
        certain = len(text) if last else certain_length(text, self._stops)
        self._held = text[certain:]
        return text[:certain]


class TokenTracer:
    """Finds the tokens that a released text came from, among those that were held back or dropped before it."""

    def __init__(self) -> None:
        self._text = ""
        self._starts: list[tuple[int, int]] = []  # of each token in `_text`, with its position in the reply
        self._count = 0

    def add(self, decoded: str, *, is_shown: bool) -> None:
        """An end token is not shown, though it may bring out a broken character that was held back."""
        if is_shown:
            self._starts.append((len(self._text), self._count))
        self._text += decoded
        self._count += 1

    def take(self, released: str, withheld: int = 0) -> tuple[int, ...]:
        """Returns the positions of the tokens in `released` that no earlier text had, and forgets all before it.

        The last `withheld` characters are known to come after it.
        """
        if not released:
            return ()
        start = self._text.rfind(released, 0, len(self._text) - withheld)
        start, end = (start, start + len(released)) if start >= 0 else (0, len(self._text))
        first = max((begin for begin, _ in self._starts if begin <= start), default=start)
        positions = tuple(position for begin, position in self._starts if first <= begin < end)
        self._starts = [(begin - end, position) for begin, position in self._starts if begin >= end]
        self._text = self._text[end:]
        return positions
