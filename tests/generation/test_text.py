import itertools

import pytest

from zoo.replies.text import StopScanner, ThinkingSplitter


def cuts(text):
    """Whole, a character at a time, and in every three parts."""
    yield [text]
    yield list(text)
    for i, j in itertools.combinations(range(len(text) + 1), 2):
        yield [text[:i], text[i:j], text[j:]]


@pytest.mark.parametrize(
    ("opened", "text", "reasoning", "answer"),
    [
        (False, "<think>\nfirst\n\nsecond\n</think>\n\nAnswer\n", "first\n\nsecond", "Answer\n"),
        (False, "\n<think>\n\n</think>\n\n  indented", "", "  indented"),
        (False, "<think>\ncut off </thi", "cut off </thi", ""),
        (True, "cut off", "cut off", ""),
        (True, "a < b\n</think>\n\nx </think> y", "a < b", "x </think> y"),
        (False, "\n Use <think> tags</think>", "", "\n Use <think> tags</think>"),
        (False, "<thin", "", "<thin"),
    ],
)
def test_every_way_to_cut_the_stream_splits_thinking_alike(opened, text, reasoning, answer):
    for parts in cuts(text):
        splitter = ThinkingSplitter(opened)
        pieces = [splitter.add(part, last=i == len(parts) - 1) for i, part in enumerate(parts)]
        assert ["".join(side) for side in zip(*pieces, strict=True)] == [reasoning, answer], parts


@pytest.mark.parametrize(
    ("stops", "text", "kept"),
    [
        (["END"], "a EN ENEND b", "a EN EN"),
        (["END"], "almost EN", "almost EN"),
        (["aab"], "aaab", "a"),
        (["abcd", "bc"], "xabcd", "xa"),
    ],
)
def test_a_stop_string_never_leaks_however_it_is_cut(stops, text, kept):
    for parts in cuts(text):
        scanner, passed = StopScanner(stops), ""
        for i, part in enumerate(parts):
            if not scanner.stopped:
                passed += scanner.add(part, last=i == len(parts) - 1)
        assert (passed, scanner.stopped) == (kept, kept != text), parts
