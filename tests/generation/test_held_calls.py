"""Calls and answers that are held to a grammar, from random weights."""

import datetime
import enum
import json
import pathlib
import random
import re
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

import zoo
from tests import tiny
from tests.published import copy_metadata
from tests.tiny import saying

XML_TEMPLATE = "{# <function= #}" + tiny.TEMPLATE
SHORT = {"type": "string", "maxLength": 5}
SMALL = {"type": "integer", "minimum": -3, "maximum": 99}


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def requiring(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TOOLS = [
    tool("look", requiring(what=SHORT, times=SMALL)),
    tool("look_up", {"type": "object", "properties": {"ok": {"type": "boolean"}, "unit": {"enum": ["m", "7", 7]}}}),
    tool("rest", {}),
]
SCHEMA_OF = {offered["function"]["name"]: offered["function"]["parameters"] for offered in TOOLS}
LOOK = {
    "JSON": '<tool_call>\n{"name": "look", "arguments": {"what": "sky", "times": 2}}\n</tool_call>',
    "XML": "<tool_call>\n<function=look>\n<parameter=what>\nsky\n</parameter>\n<parameter=times>\n2\n</parameter>\n"
    "</function>\n</tool_call>",
}


@pytest.fixture(params=["JSON", "XML"])
def form(request):
    return request.param


@pytest.fixture
def model(copy_of, form):
    template = XML_TEMPLATE if form == "XML" else tiny.TEMPLATE
    checkpoint = copy_of("qwen3").edit("tokenizer_config.json", chat_template=template)
    return zoo.load(checkpoint.edit(max_position_embeddings=8192), device="cpu")


def sampled(model, count=12, **options):
    return model.generate_batch([str(index) for index in range(count)], temperature=2, max_tokens=2000, **options)


def called(replies, schemas=SCHEMA_OF):
    """The names of all calls, which have to fit their schemas."""
    for reply in replies:
        assert (reply.finish_reason, reply.text) == ("tool_calls", "")
        for call in reply.tool_calls:
            jsonschema.validate(call.arguments, schemas[call.name])
    return [call.name for reply in replies for call in reply.tool_calls]


def test_a_required_call_names_an_offered_function_and_fits_its_schema(model):
    replies = sampled(model, 24, tools=TOOLS, tool_choice="required")
    assert set(called(replies)) == SCHEMA_OF.keys()
    assert max(len(reply.tool_calls) for reply in replies) > 1


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "look"}}}, {"look"}),
        ({"tool_choice": {"type": "function", "name": "look_up"}}, {"look_up"}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, SCHEMA_OF.keys()),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
          "parallel_tool_calls": False}, {"look_up", "rest"}),
    ],
)  # fmt: skip
def test_the_choice_limits_the_names_and_the_number_of_calls(model, options, names):
    found = called(sampled(model, 24, tools=TOOLS, **options))
    assert (set(found), len(found)) == (names, 24)


def random_schema(rng, depth=0):
    leaves = [
        SHORT, SMALL, {"type": "boolean"}, {"type": "null"}, {"enum": ["a", "null", "1", 1, None, "two\nlines"]},
        {"const": "True"}, {"type": "string", "pattern": "^[a-c]{2}$"}, {"type": "string", "format": "date"},
        {"type": ["string", "null"], "maxLength": 4}, {"type": "string", "minLength": 2, "maxLength": 2},
        {"$ref": "#/$defs/Small"},
    ]  # fmt: skip
    kind = rng.choice(["leaf", "leaf", "list", "object", "union"] if depth < 2 else ["leaf"])
    if kind == "leaf":
        return rng.choice(leaves)
    if kind == "list":
        return {"type": "array", "items": random_schema(rng, depth + 1), "maxItems": 2}
    parts = [random_schema(rng, depth + 1) for _ in range(2)]
    return {"anyOf": parts} if kind == "union" else requiring(a=parts[0], b=parts[1])


@pytest.mark.parametrize("seed", range(8))
def test_arguments_fit_random_schemas(model, seed):
    rng = random.Random(seed)
    schema = requiring(**{name: random_schema(rng) for name in ("x", "a b", "é")}) | {"$defs": {"Small": SMALL}}
    schema["required"] = schema["required"][: 1 + seed % 3]
    tools = [tool("f", schema, strict=True)]
    assert called(sampled(model, 8, tools=tools, tool_choice="required", parallel_tool_calls=False), {"f": schema})


def test_a_forced_call_may_follow_thinking(model):
    replies = sampled(model, tools=TOOLS, tool_choice="required", thinking=True, thinking_token_budget=20)
    assert called(replies)
    assert any(reply.reasoning for reply in replies)


def test_with_a_schema_and_tools_a_reply_is_a_call_or_an_answer(model):
    replies = sampled(model, 24, tools=TOOLS, json_schema=requiring(answer=SMALL))
    answers = [json.loads(reply.text) for reply in replies if reply.finish_reason == "stop"]
    assert called([reply for reply in replies if reply.finish_reason != "stop"])
    assert answers
    for answer in answers:
        jsonschema.validate(answer, requiring(answer=SMALL))


STRICT = [tool("look", SCHEMA_OF["look"], strict=True)]


def test_strict_tools_leave_text_and_thinking_free(model, form):
    reply = saying(model, f"<think>Hm</think>1 < 2 <tool é\n\n{LOOK[form]}<|im_end|>").generate("Hi", tools=STRICT)
    assert (reply.reasoning, reply.text) == ("Hm", "1 < 2 <tool é")
    assert reply.tool_calls == [zoo.ToolCall("look", {"what": "sky", "times": 2})]


def test_strict_tools_allow_a_reply_with_no_call(model):
    reply = saying(model, "No need.<|im_end|>").generate("Hi", tools=STRICT)
    assert (reply.text, reply.finish_reason) == ("No need.", "stop")


def test_a_strict_call_is_held_from_its_opening_tag(model, form):
    reply = saying(model, LOOK[form].replace("look", "nope") + "<|im_end|>").generate(
        "Hi", tools=STRICT, max_tokens=900
    )
    assert set(called([reply])) == {"look"}


def test_drafts_under_a_grammar_change_no_token(model):
    options = {"tools": TOOLS, "tool_choice": "required", "seed": 3}
    drafted = sampled(model, 3, speculate="ngram", **options)
    assert drafted == sampled(model, 3, **options)
    repeating = {"regex": "(abc){20}[a-z]{30}", "seed": 1}
    drafted = sampled(model, 2, speculate="ngram", **repeating)
    assert drafted == sampled(model, 2, **repeating)
    assert all(0 < reply.accepted_tokens < reply.drafted_tokens for reply in drafted)


@pytest.mark.parametrize("pattern", [r"[0-9]{3}-[a-f]+x", r"^(yes|no)$", r"a/b\\c\"é\n", r"\d\.\d", ""])
def test_an_answer_matches_its_regex(text_model, pattern):
    assert all(re.fullmatch(pattern, reply.text) for reply in sampled(text_model, 6, regex=pattern))


def test_an_answer_is_one_of_the_choices_even_where_one_begins_another(text_model):
    choices = ["no", "not so", 'a "b"\\', "é\n"]
    assert {reply.text for reply in sampled(text_model, 48, choices=choices)} == set(choices)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]


class Record(pydantic.BaseModel, extra="forbid"):
    colours: Annotated[set[Colour], pydantic.Field(max_length=2)]
    path: Annotated[pathlib.Path, pydantic.Field(json_schema_extra={"maxLength": 4})]
    key: pydantic.UUID4
    day: datetime.date
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def test_schemas_as_pydantic_writes_them_are_served(model):
    schema = Record.model_json_schema()
    schema["properties"]["overlapping"] = {"oneOf": [SMALL, {"enum": [1, 200]}]}
    answers = [json.loads(reply.text) for reply in sampled(model, 4, json_schema=schema)]
    calls = sampled(model, 4, tools=[tool("f", schema, strict=True)], tool_choice={"name": "f"})
    for written in [*answers, *(reply.tool_calls[0].arguments for reply in calls)]:
        written.pop("overlapping", None)
        Record.model_validate(written)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "none to call"), ({"tools": TOOLS, "tool_choice": "look"}, "tool_choice must"),
        ({"tools": TOOLS, "tool_choice": {"name": "lok"}}, "one of tools, not 'lok'.*look"),
        ({"tools": [tool("f", requiring(a={"type": "colour"}), strict=True)]}, "the tool 'f' cannot be followed"),
        ({"regex": "(a"}, "regex cannot be followed"), ({"regex": r"(a)\1"}, "regex cannot be followed"),
        ({"choices": []}, "choices must"), ({"choices": ["a"], "regex": "a"}, "cannot be combined"),
    ],
)  # fmt: skip
def test_what_cannot_be_followed_is_refused_before_any_work(model, options, message):
    with pytest.raises(zoo.InputError, match=message):
        model.stream("Hi", **options)


def test_a_tool_that_is_not_strict_is_still_called_when_its_schema_cannot_be_followed(model, form, caplog):
    tools = [tool("look", requiring(what={"type": f"text in {form}"}, times=SMALL))]
    reply = saying(model, f"{LOOK[form]}<|im_end|>").generate("Hi", tools=tools, tool_choice="required")
    assert reply.tool_calls == [zoo.ToolCall("look", {"what": "sky", "times": 2})]
    assert "only to their names and types" in caplog.text


@pytest.mark.parametrize("strict", [False, True])
def test_long_arguments_arrive_as_they_are_written(model, form, strict):
    text = 'print("é")\n' * 60
    written = {
        "JSON": f'{{"name": "write", "arguments": {{"n": 1, "text": {json.dumps(text, ensure_ascii=False)}}}}}',
        "XML": f"<function=write>\n<parameter=n>\n1\n</parameter>\n<parameter=text>\n{text}\n</parameter>\n</function>",
    }[form]
    tools = [tool("write", requiring(n=SMALL, text={"type": "string"}), strict=strict)]
    pieces = list(saying(model, f"<tool_call>\n{written}\n</tool_call><|im_end|>").stream("Hi", tools=tools))
    partial, (whole,) = [piece.partial_call for piece in pieces if piece.partial_call], pieces[-1].reply.tool_calls
    assert whole.arguments == {"n": 1, "text": text}
    assert {call.id for call in partial} == {whole.id}
    assert len({call.arguments["text"] for call in partial}) > 20
    assert all(text.startswith(call.arguments["text"]) for call in partial)


TEXT = {"type": "string"}


@pytest.mark.parametrize("form", ["XML"])
@pytest.mark.parametrize(
    ("schema", "body", "arguments"),
    [
        ({}, "<parameter=a>\n</parameter>\n<parameter=b>\n7</parameter>\n", {"a": "", "b": "7"}),
        ({}, "<parameter=a>\n</parameter> x\n\n</parameter>\n", {"a": "</parameter> x\n"}),
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "<parameter=b>\n123\n</parameter>\n", {"b": "123"}),
        ({"properties": {"a": TEXT | {"example": "x"}}}, "<parameter=a>\nOslo\n</parameter>\n", {"a": "Oslo"}),
        ({"properties": {"a": TEXT | {"nullable": True}}}, "<parameter=a>\nNone\n</parameter>\n", {"a": None}),
    ],
)  # fmt: skip
def test_xml_values_as_models_write_them_are_allowed_and_read(model, schema, body, arguments):
    tools = [tool("f", {"properties": {"a": TEXT, "b": TEXT}} | schema, strict=True)]
    saying(model, f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call><|im_end|>")
    assert model.generate("Hi", tools=tools, max_tokens=200).tool_calls == [zoo.ToolCall("f", arguments)]


def test_a_stop_string_does_not_cut_a_required_call(model):
    assert called(sampled(model, 2, tools=TOOLS, tool_choice="required", stop="\n"))


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3.5-0.8B"])
def test_calls_are_held_with_a_published_template_and_vocabulary(metadata, tmp_path, name):
    copy_metadata(metadata(name), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    size = config.get("text_config", config)["vocab_size"]
    (tmp_path / "config.json").write_text(
        json.dumps(tiny.CONFIGS["qwen3"] | {"vocab_size": size, "eos_token_id": None, "tie_word_embeddings": False})
    )
    model = zoo.from_config(tmp_path, device="cpu")
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    replies = sampled(model, 4, **options) + sampled(model, 4, thinking=True, thinking_token_budget=5, **options)
    assert len(called(replies)) == 8
    opening = "<tool_call>\n<function=" if name.startswith("Qwen3.5") else '<tool_call>\n{"name": "'
    assert all(opening in model.processor.decode(reply.tokens) for reply in replies)

    written = LOOK["XML" if name.startswith("Qwen3.5") else "JSON"]
    for most in (255, 100_000):
        tools = [tool("look", requiring(what={"type": "string", "minLength": 1, "maxLength": most}, times=SMALL))]
        reply = saying(zoo.from_config(tmp_path, device="cpu"), f"{written}<|im_end|>").generate(
            "Hi", tools=tools, tool_choice="required", temperature=0
        )
        assert reply.tool_calls == [zoo.ToolCall("look", {"what": "sky", "times": 2})]
