import json
import random

import jsonschema
import pytest

import zoo
from tests.tiny import saying
from zoo.replies.tools import CallScanner

PROPERTIES = {
    "code": {"type": "string"}, "count": {"type": "integer"}, "flag": {"type": "boolean"}, "ratio": {"type": "number"},
    "items": {"type": "array"}, "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "nested": {"$ref": "#/$defs/Nested"}, "level": {"enum": [1, 2]},
}  # fmt: skip
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"Nested": {"type": "object"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": PARAMETERS}}]
JSON = '<tool_call>\n{"name": "look", "arguments": {"code": "a</tool_call>b"}}\n</tool_call>'


def xml(**arguments):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=look>\n{body}</function>\n</tool_call>"


def scan(text, cut_off=False):
    """The same for every way of splitting the text."""
    rng, results = random.Random(0), []
    for cuts in ([], list(range(1, len(text))), *(sorted(rng.sample(range(len(text)), 4)) for _ in range(20))):
        scanner, ends = CallScanner(TOOLS), [*cuts, len(text)]
        parts = [scanner.add(text[a:b], b == len(text), cut_off) for a, b in zip([0, *cuts], ends, strict=True)]
        results.append(("".join(own for own, _ in parts), [call.arguments for _, calls in parts for call in calls]))
    assert all(result == results[0] for result in results)
    return results[0]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("code", "00731", "00731"), ("code", "7", "7"), ("code", " two\nlines\n", " two\nlines\n"),
            ("code", "null", "null"),
        ("code", "a</parameter>b", "a</parameter>b"), ("count", "7", 7), ("count", "7.0", 7),
            ("count", "seven", "seven"),
        ("count", "true", "true"), ("flag", "True", True), ("flag", "false", False), ("ratio", "1e999", "1e999"),
        ("ratio", "NaN", "NaN"), ("ratio", "0.5", 0.5), ("items", "[1, 'a']", [1, "a"]), ("maybe", "None", None),
        ("maybe", "3", 3), ("nested", '{"a": 1}', {"a": 1}), ("level", "2", 2), ("unknown", "5", "5"),
    ],
)  # fmt: skip
def test_xml_arguments_are_typed_by_the_schema(key, text, value):
    (arguments,) = scan(xml(**{key: text}))[1]
    assert (arguments, type(arguments[key])) == ({key: value}, type(value))


@pytest.mark.parametrize(
    ("text", "shown", "calls"),
    [
        (f"Let me see.\n\n{JSON}\n{xml(count=1, code='x')}\n", "Let me see.",
            [{"code": "a</tool_call>b"}, {"count": 1, "code": "x"}]),
        (xml(), "", [{}]),
        (f"A\n{xml()}\n\nB ", "A\n\nB ", [{}]),
        ('<tool_call>{"name": "look", "arguments": "{\\"count\\": 1}"}', "", [{"count": 1}]),
        ("So <tool_call>{broken</tool_call> it is ", "So <tool_call>{broken</tool_call> it is ", []),
        (f"<tool_call>[1]</tool_call>{xml()}", "<tool_call>[1]</tool_call>", [{}]),
        ("1 < 2 <tool_ \n", "1 < 2 <tool_ \n", []),
    ],
)  # fmt: skip
def test_calls_leave_the_text_and_what_does_not_parse_stays(text, shown, calls):
    assert scan(text) == (shown, calls)


def test_a_call_that_was_cut_off_stays_text():
    assert scan(xml(count=1)[:-5], cut_off=True) == (xml(count=1)[:-5], [])


@pytest.mark.parametrize("call", [JSON, xml(code="a</tool_call>b")], ids=["JSON", "XML"])
def test_a_reply_has_its_calls_and_none_from_its_thinking(text_model, call):
    pieces = list(saying(text_model, f"<think>{xml()}</think>Wait.\n{call}<|im_end|>").stream("Hi", tools=TOOLS))
    reply = pieces[-1].reply
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("Wait.", xml(), "tool_calls")
    assert reply.tool_calls == [own for piece in pieces for own in piece.tool_calls]
    assert reply.tool_calls == [zoo.ToolCall("look", {"code": "a</tool_call>b"})]
    assert reply.message["tool_calls"][0]["id"] == reply.tool_calls[0].id


def test_without_tools_a_call_is_text(text_model):
    assert saying(text_model, f"{JSON}<|im_end|>").generate("Hi").text == JSON


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3.5-35B-A3B"])
def test_what_a_published_template_writes_is_read_back(metadata, tmp_path, name):
    from tests.published import copy_metadata

    copy_metadata(metadata(name), tmp_path)
    processor = zoo.from_config(tmp_path, device="meta", num_layers=1).processor
    arguments = {"code": "00731", "count": 7, "flag": True, "items": ["é", None], "nested": {"a": 1.5}, "maybe": None}
    reply = zoo.Reply("", "", [], "tool_calls", 0, [zoo.ToolCall("look", arguments)] * 2)
    talk = [{"role": "user", "content": "Hi"}, reply.message]
    text = processor.decode(processor([talk], tools=TOOLS, add_generation_prompt=False)["input_ids"][0])
    assert scan(text.rpartition("</think>\n\n")[2].partition("<|im_end|>")[0]) == ("", [arguments] * 2)


SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "size": {"enum": [1, 20]}, "ok": {"type": "boolean"}},
    "required": ["name", "size", "ok"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_a_random_model_keeps_to_a_schema_in_a_batch(text_model, speculate):
    for reply in text_model.generate_batch(list("abcd"), json_schema=SCHEMA, temperature=1, speculate=speculate):
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert reply.finish_reason == "stop"


def test_a_continued_message_and_its_reply_fit_the_schema_together(text_model):
    def continuing(text):
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]
        return text + text_model.generate(chat, json_schema=SCHEMA, continue_final_message=True).text

    jsonschema.validate(json.loads(continuing('{"name": "a')), SCHEMA)
    with pytest.raises(zoo.InputError, match="not the beginning of an answer"):
        continuing("Sure:")


def test_thinking_before_the_json_is_free(text_model):
    reply = saying(text_model, "Hm, no.\n</think>\n\ntrue<|im_end|>").generate(
        "Hi", json_schema={"type": "boolean"}, thinking=True
    )
    assert (reply.reasoning, reply.text) == ("Hm, no.", "true")


@pytest.mark.parametrize(
    "options",
    [{"json_schema": {"type": "colour"}}, {"json_schema": "{}"}, {"json_schema": {"const": {1}}},
     {"json_schema": {}, "regex": "a"}, {"json_schema": {}, "ignore_eos": True}],
)  # fmt: skip
def test_a_bad_schema_is_refused_before_any_work(text_model, options):
    with pytest.raises(zoo.InputError, match="json_schema"):
        text_model.stream("Hi", **options)
