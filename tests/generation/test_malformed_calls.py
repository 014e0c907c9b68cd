"""A call comes back as the model meant it, or stays text, however the stream is split."""

import json
import random

import pytest

import zoo
from tests.tiny import saying
from zoo.replies import tools
from zoo.replies.tools import CallScanner

PROPERTIES = {
    "title": {"type": "string"}, "body": {"type": "string"}, "count": {"type": "integer"},
    "tags": {"type": "array"}, "done": {"type": "boolean"}, "extra": {},
}  # fmt: skip
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"properties": PROPERTIES}}} for name in "ab"]


def xml_parts(name, arguments, gap="\n"):
    """Tags are at the even places."""
    parts = ["<tool_call>", gap, f"<function={name}>", gap]
    for key, value in arguments.items():
        text = json.dumps(value) if isinstance(value, (list, dict)) else str(value)
        parts += [f"<parameter={key}>", f"{gap}{text}{gap}", "</parameter>", gap]
    return [*parts, "</function>", gap, "</tool_call>"]


def json_parts(name, arguments, gap="\n"):
    return ["<tool_call>", gap + json.dumps({"name": name, "arguments": arguments}) + gap, "</tool_call>"]


def xml(name="a", **arguments):
    return "".join(xml_parts(name, arguments))


def in_json(name="a", **arguments):
    return "".join(json_parts(name, arguments))


def scan(text, offered=TOOLS, cut_off=False):
    """The text that is shown and the calls, which must be the same whole, by characters and in random pieces."""
    rng, results = random.Random(text), []
    for cuts in ([], range(1, len(text)), *(sorted(rng.sample(range(len(text)), count)) for count in (2, 9))):
        scanner, spans = CallScanner(offered), zip([0, *cuts], [*cuts, len(text)], strict=True)
        parts = [scanner.add(text[start:end], end == len(text), cut_off) for start, end in spans]
        calls = [(call.name, call.arguments) for _, found in parts for call in found]
        results.append(("".join(shown for shown, _ in parts), calls))
    assert all(result == results[0] for result in results), text
    return results[0]


PLAIN = ["Plan", "", "007", "two\nlines", " padded ", "ends a line\n", "\n\nfar", 'say "é" \\', "a < b > c", "{}"]
WITH_TAGS = [
    "a</tool_call>b", "a</parameter>b", "x </function> y", "a <tool_call> b", "see <function=a> there",
    "a <parameter=count> b", "x</function>\n</tool_call> y", '<parameter name="x">\n1\n</parameter>\n<end/>',
    's = "<tool_call>{" + x', 're.compile("<function=(.*)><parameter=")',
]  # fmt: skip
QUOTING = [f"Write:\n{xml('b', count=1)}\nlike so", in_json("b", count=1)]


def random_arguments(rng, texts):
    values = {
        "title": rng.choice(texts), "body": rng.choice(texts), "count": rng.randint(-9, 99), "tags": ["x", None],
        "done": rng.random() < 0.5, "extra": rng.choice([{"k": [1]}, "word", 2.5]), "undeclared": "word",
    }  # fmt: skip
    return dict(rng.sample(sorted(values.items()), rng.randint(0, 4)))


@pytest.mark.parametrize(
    ("form", "gap", "texts"),
    [
        (xml_parts, "\n", PLAIN + WITH_TAGS + QUOTING),
        (xml_parts, "", [text for text in PLAIN if text == text.strip("\n")]),
        (json_parts, "\n", PLAIN + WITH_TAGS + QUOTING),
    ],
    ids=["XML", "XML on one line", "JSON"],
)
def test_any_call_with_any_one_tag_dropped_comes_back_as_meant_or_as_text(form, gap, texts):
    rng, mended = random.Random(0), 0
    for _ in range(40):
        meant = [(rng.choice("ab"), random_arguments(rng, texts)) for _ in range(rng.randint(1, 3))]
        before, after = rng.choice(["", "Let me see.\n\n"]), rng.choice(["", "\n", "\nDone."])
        whole = ["".join(form(*call, gap)) for call in meant]
        assert scan(before + "\n".join(whole) + after) == (before.strip() + after.rstrip(), meant)
        index = rng.randrange(len(meant))
        parts = form(*meant[index], gap)
        for dropped in range(0, len(parts), 2):
            head, tail = "".join(parts[:dropped]), "".join(parts[dropped + 1 :])
            for damaged in dict.fromkeys([head + tail, head + tail.removeprefix("\n")]):  # The tag, or its line.
                text = before + "\n".join([*whole[:index], damaged, *whole[index + 1 :]]) + after
                shown, calls = scan(text)
                if calls == meant:
                    assert shown.split() == (before + after).split(), text
                    mended += 1
                else:
                    assert calls == meant[:index] + meant[index + 1 :], text
                    assert damaged.strip() in shown, text
    assert mended > 20


NOTE = {"title": "Plan", "body": "Buy tea"}


@pytest.mark.parametrize(
    "damaged",
    [
        xml(**NOTE).replace("</parameter>\n", "", 1),
        xml(**NOTE).replace("</parameter>\n", ""),
        xml(**NOTE).replace("tea\n</parameter>\n", "tea\n"),
        xml(**NOTE).replace("tea\n</parameter>\n", "tea"),
        xml(**NOTE).replace("</function>\n", ""),
        xml(**NOTE).replace("\n</tool_call>", ""),
        xml(**NOTE).replace("<tool_call>\n", ""),
        xml(**NOTE).replace("</parameter>\n</function>\n", ""),
        in_json(**NOTE).replace("\n</tool_call>", ""),
        in_json(**NOTE).replace('"name"', '"id": "1", "type": "function", "name"'),
    ],
)
def test_a_call_with_one_clear_reading_is_mended_and_the_next_one_survives(damaged):
    assert scan(damaged) == ("", [("a", NOTE)])
    assert scan(f"{damaged}\n{xml('b', count=1)}") == ("", [("a", NOTE), ("b", {"count": 1})])


@pytest.mark.parametrize(
    "damaged",
    [
        xml(**NOTE).replace("<parameter=body>\n", ""),
        xml(**NOTE).replace("<parameter=body>", "<parameter=body"),
        xml(**NOTE).replace("<parameter=body>", '<parameter name="body">'),
        xml(**NOTE).replace("<parameter=body>", "<parameter=title>"),
        xml(**NOTE).replace("</parameter>", "</parameter>\n</parameter>", 1),
        xml(**NOTE).replace("</parameter>", "</parameter>\nand also", 1),
        xml(**NOTE).replace("</parameter>", "</param>", 1),
        xml(**NOTE).replace("tea\n</parameter>", "tea\n</body>"),
        xml(**NOTE).replace("tea\n</parameter>", "tea\n</parameter"),
        xml("unknown", **NOTE).replace("<tool_call>\n", ""),
        xml(title="a").replace("</parameter>\n</function>", "</function>\n</parameter>"),
        xml(title="a").replace("</parameter>", "<parameter>"),
        xml(**NOTE).replace("\n</parameter>", "</parameter>,", 1),
        xml(**NOTE).replace("\n</parameter>\n<parameter=body>\n", "<parameter=body>"),
        "".join(xml_parts("a", {"body": "use <parameter=title> here"}, "")),
        in_json(body="".join(xml_parts("b", {}, ""))).replace("<tool_call>\n", ""),
        in_json(body="".join(xml_parts("b", {}, ""))).replace("}}", "}"),
        "In prose, <function=a></function> is no call.",
        '<tool_call>{"name": "a", "title": "Plan"}</tool_call>',
        '<tool_call>{"name": "a", "args": {"title": "Plan"}}</tool_call>',
        '<tool_call>{"name": "a", "arguments": {"title": "Plan"}, "body": "Buy tea"}</tool_call>',
        '<tool_call>{"name": "a", "arguments": {"title": "Plan", "title": "Tea"}}</tool_call>',
        '<tool_call>{"name": "a", "arguments": 0}</tool_call>',
        '<tool_call>{"name": "a", "arguments": {"title": "5" tall"}}</tool_call>',
        '<tool_call>{"name": "a", "arguments": {"title": "Plan"}</tool_call>',
    ],
)
def test_a_call_that_would_be_altered_stays_text_and_the_next_one_survives(damaged):
    assert scan(f"{damaged}\n{in_json('b', count=1)}") == (damaged, [("b", {"count": 1})])


@pytest.mark.parametrize("fields", ['"arguments": {}, "thought": "x"', '"arguments": {}, "index": 0', '"id": "1"'])
def test_a_note_beside_no_arguments_does_not_spoil_a_call(fields):
    assert scan(f'<tool_call>{{"name": "a", {fields}}}</tool_call>') == ("", [("a", {})])


def test_a_stop_string_after_a_mentioned_tag_makes_no_call(text_model):
    reply = saying(text_model, xml(title="use </function> END here")).generate("Hi", tools=TOOLS, stop="END")
    assert (reply.tool_calls, reply.text.endswith("use </function> ")) == ([], True)


def test_a_call_that_the_prompt_begins_is_finished(text_model):
    begun, rest = in_json(count=1).split('"a"')
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": begun + '"a"'}]
    reply = saying(text_model, f"{rest}<|im_end|>").generate(chat, tools=TOOLS, continue_final_message=True)
    assert (reply.text, reply.tool_calls) == ("", [zoo.ToolCall("a", {"count": 1})])


@pytest.mark.parametrize("write", [xml, in_json])
def test_wherever_a_call_is_cut_off_neither_it_nor_one_that_it_quotes_is_made(write):
    text = write(title="a</function>b", body=QUOTING[0])
    for end in range(10, len(text), 3):
        assert scan(text[:end], cut_off=True) == (text[:end], [])


def read_value(parameters, text, write=xml):
    ((_, arguments),) = scan(write(x=text), [{"name": "a", "parameters": parameters}])[1]
    return arguments["x"], type(arguments["x"])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({}, '{"k": [1]}', {"k": [1]}), (True, "[1]", [1]), ({}, "7", 7), ({}, "True", True), ({}, "None", None),
        ({}, "007", "007"), ({}, "1.10", "1.10"), ({}, '"quoted"', '"quoted"'), ({}, "{broken", "{broken"),
        ({"type": "string"}, '{"k": 1}', '{"k": 1}'), ({"maxLength": 9}, "7", "7"),
        ({"default": "7"}, "7", "7"), ({"format": "date"}, "2024", "2024"), ({"minimum": 0}, "1.50", 1.5),
        ({"type": ["string", "array"]}, '["a"]', ["a"]), ({"type": ["string", "integer"]}, "7", "7"),
        ({"enum": ["auto", 1]}, "1", 1), ({"enum": ["1", 2]}, "1", "1"), ({"enum": ["None", None]}, "None", "None"),
        ({"anyOf": [{"const": "auto"}, {"type": "integer"}]}, "7", 7), ({"const": [1]}, "[1]", [1]),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "number"}]}, "7", 7),
        ({"type": "integer", "nullable": True}, "null", None), ({"type": "INTEGER"}, "7", 7),
        ({"type": "float"}, "0.5", 0.5), ({"type": "boolean"}, "TRUE", True), ({"type": "integer"}, "1e23", 10**23),
        ({"type": "integer"}, "7.5", "7.5"), ({"type": "array"}, "1,000", "1,000"),
        ({"$ref": "#/$defs/a~1b%20c/anyOf/1"}, "7.0", 7), ({"$ref": "#/$defs/Loop"}, "7.0", 7),
    ],
)  # fmt: skip
def test_a_value_takes_the_type_that_its_schema_states(schema, text, value):
    definitions = {
        "a/b c": {"anyOf": [{"type": "string"}, {"type": "integer"}]},
        "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}] * 50 + [{"type": "integer"}]},
    }
    assert read_value({"properties": {"x": schema}, "$defs": definitions}, text) == (value, type(value))


INTEGER = {"properties": {"x": {"type": "integer"}}}


@pytest.mark.parametrize("write", [xml, in_json])
@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/definitions/Arguments", "definitions": {"Arguments": INTEGER}},
        {"allOf": [{"properties": {"x": {"description": "A count."}}}, INTEGER]},
        {"oneOf": [{"properties": {"y": {"type": "string"}}}, INTEGER]},
        {"if": {}, "then": INTEGER},
        {"additionalProperties": {"type": "integer"}},
        {"patternProperties": {"^y": {"type": "string"}, "(": {"type": "string"}, "^[w-x]": {"type": "integer"}}},
    ],
)
def test_a_parameters_schema_is_found_wherever_it_stands(parameters, write):
    assert read_value(parameters, "7", write) == (7, int)


@pytest.mark.parametrize("text", ["7", "null", '{"k": 1}'])
@pytest.mark.parametrize("schema", [{}, {"type": ["string", "null", "object"]}])
def test_a_json_string_stays_one_where_the_schema_allows_it(schema, text):
    assert read_value({"properties": {"x": schema}}, text, in_json) == (text, str)


@pytest.mark.parametrize("write", [xml, in_json])
def test_a_long_call_is_read_a_few_times_and_not_once_for_each_piece(monkeypatch, write):
    read_call, characters_read = tools.read_call, []
    monkeypatch.setattr(tools, "read_call", lambda *args: characters_read.append(len(args[0])) or read_call(*args))
    body = "</tool_call> " + "<p>word</p>\n" * 2000
    scanner, text = CallScanner(TOOLS), write(body=body)
    calls = [call for at in range(0, len(text), 4) for call in scanner.add(text[at : at + 4], False, False)[1]]
    assert calls == [zoo.ToolCall("a", {"body": body})]
    assert sum(characters_read) < 4 * len(text)


CALL = xml(count=1)


@pytest.mark.parametrize(
    ("said", "reasoning", "count"),
    [
        (f"Hm.\n{CALL}\n<|im_end|>", "Hm.", 1),
        (f"Hm.\n{in_json(count=1)}\n{CALL}<|im_end|>", "Hm.", 2),
        (f"Perhaps {xml('b')}, or\n{CALL}<|im_end|>", f"Perhaps {xml('b')}, or", 1),
        (f"Hm.\n{CALL}\nOr not.<|im_end|>", f"Hm.\n{CALL}\nOr not.", 0),
        (f"Hm.\n{CALL}\n</think><|im_end|>", f"Hm.\n{CALL}", 0),
        (f"Hm.\n{CALL[:-25]}<|im_end|>", f"Hm.\n{CALL[:-25]}", 0),
        (f"Hm.\n{CALL}", f"Hm.\n{CALL}", 0),
    ],
    ids=["one", "two", "after a draft", "thought better of", "closed", "unfinished", "out of tokens"],
)
def test_calls_in_thinking_count_only_if_the_turn_ends_on_them(text_model, said, reasoning, count):
    length = len(text_model.processor.encode(said))
    pieces = list(saying(text_model, said).stream("Hi", tools=TOOLS, thinking=True, max_tokens=length))
    reply = pieces[-1].reply
    assert (reply.reasoning, reply.text) == (reasoning, "")
    assert reply.tool_calls == [zoo.ToolCall("a", {"count": 1})] * count
    assert (reply.finish_reason == "tool_calls") == bool(count)
    assert "".join(piece.reasoning for piece in pieces) == reasoning
