"""Messages through chat templates. The published templates run on the tiny tokenizer, so that this is quick."""

import dataclasses
import functools
import json

import numpy as np
import pytest
import torch
import transformers
from openai.types.chat import ChatCompletionFunctionTool, ChatCompletionMessage

import zoo
from tests.tiny import ID, TEMPLATE, TOKENS, Copy, picture, turn
from zoo.fields import Fields
from zoo.inputs.template import read_templates

PUBLISHED = ["Qwen3-0.6B", "Qwen3-VL-4B-Instruct", "Qwen3-VL-30B-A3B-Thinking", "Qwen3.5-0.8B", "Qwen3.6-35B-A3B"]
QWEN3, INSTRUCT, _, QWEN3_5, QWEN3_6 = PUBLISHED
BOX, CITE = TOKENS, TOKENS + 1
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def call(arguments):
    return {"id": "1", "type": "function", "function": {"name": "look", "arguments": arguments}}


def round_trip(assistant):
    return [said("user", "Hi"), assistant, said("tool", "rain")]


HISTORY = [said("user", "One?"), said("assistant", "1", reasoning_content="Count."), said("user", "Two?")]


@pytest.fixture(scope="module")
def folder_with(checkpoint, metadata, tmp_path_factory):
    """A tiny checkpoint with two more special tokens, and a template given by its source or its model's name."""

    @functools.cache
    def make(template):
        if template in PUBLISHED:
            settings = Fields.read(metadata(template) / "tokenizer_config.json", optional=True)
            template = read_templates(metadata(template), settings, {})["default"].source
        return (
            Copy(checkpoint("qwen3_vl"), tmp_path_factory.mktemp("chat") / "model")
            .edit(section="text_config", max_position_embeddings=2048)
            .edit("tokenizer_config.json", chat_template=template, extra_special_tokens=["<|box_start|>", "<cite>"])
            .folder
        )

    return make


@pytest.fixture(scope="module")
def processor(folder_with):
    return functools.cache(lambda template: zoo.from_config(folder_with(template), device="meta").processor)


@pytest.fixture(scope="module")
def ours(processor):
    def render(template, messages, **options):
        return processor(template).decode(processor(template)(messages, **options)["input_ids"][0])

    return render


@pytest.fixture(scope="module")
def theirs(folder_with):
    tokenizer = functools.cache(lambda template: transformers.AutoTokenizer.from_pretrained(folder_with(template)))

    def render(template, messages, **options):
        options.setdefault("add_generation_prompt", "continue_final_message" not in options)
        return tokenizer(template).apply_chat_template(messages, tokenize=False, **options)

    return render


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("tools", [None, [TOOL]])
@pytest.mark.parametrize("place", [1, 4])
def test_every_system_and_developer_message_reaches_the_prompt(ours, theirs, name, tools, place):
    history = [said(message["role"], message["content"]) for message in HISTORY]
    chat = [said("system", "A"), *history]
    chat.insert(place, said("system", "B"))
    shown_in_place = name in (QWEN3, "Qwen3-VL-30B-A3B-Thinking")
    expected = theirs(name, chat if shown_in_place else [said("system", "A\n\nB"), *history], tools=tools)
    chat[place] = said("developer", "B")
    assert ours(name, chat, tools=tools) == expected


def showing(condition="true", body="{{ m.content }}"):
    return f"{{% for m in messages if {condition} %}}{body}{{% endfor %}}{{{{ (tools or [])[:1] }}}}"


@pytest.mark.parametrize(
    ("template", "chat", "lost"),
    [
        (showing("m.role != 'system'"), [said("system", "Hi"), said("user", "Hi")], r"message 0 \(system\)"),
        (showing("m.role != 'tool'"), [said("user", "rain"), said("tool", "rain")], r"message 1 \(tool\)"),
        ("{{ messages[-1].content }}", [said("user", "Hi"), said("user", "Hi")], "message 0"),
        (showing(), round_trip(said("assistant", "", tool_calls=[call({})])), "the call of look in message 1"),
        (
            showing(body="{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"),
            round_trip(said("assistant", "", tool_calls=[call({"a": 1})])),
            "the arguments of the call of look",
        ),
        (showing(body="<|image_pad|>{{ m.content[0].text }}"), [turn("a", picture(8, 8), "a")], "text of message 0"),
        (showing(), [said("user", "Hi")], "tool 1"),
        (QWEN3, [said("user", "Hi", tool_calls=[call({})])], "the call of look in message 0"),
    ],
    ids=range(8),
)
def test_what_a_template_would_drop_is_refused_by_name(ours, template, chat, lost):
    with pytest.raises(zoo.InputError, match=f"would leave out .*{lost}"):
        ours(template, chat, tools=[TOOL] * 2 if lost == "tool 1" else None)


def test_a_template_may_change_the_text_that_it_shows(ours):
    assert ours(showing(body="{{ m.content | trim | upper | tojson }}"), ' a"b ') == '"A\\"B"[]'


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        (QWEN3_6, {"preserve_thinking": True}),
        (QWEN3_6, {"enable_thinking": False}),
        (QWEN3_5, {"enable_thinking": True}),
        (
            TEMPLATE + "{{ documents[0].text }}{{ style }}{{ messages[1].reasoning_content }}",
            {"documents": [{"text": "A"}], "style": 3},
        ),
    ],
    ids=range(4),
)
def test_variables_reach_the_template(ours, theirs, name, variables):
    assert ours(name, HISTORY, chat_template_kwargs=variables) == theirs(name, HISTORY, **variables)
    assert ours(name, HISTORY, chat_template_kwargs=variables) != ours(QWEN3_5 if "{" in name else name, HISTORY)


def test_pictures_are_numbered_with_add_vision_id(ours):
    text = ours(INSTRUCT, "Hi", images=[picture(8, 8)] * 2, chat_template_kwargs={"add_vision_id": True})
    assert "<|vision_end|>Picture 2: <|vision_start|>" in text


def test_an_effort_reaches_the_template_and_switches_thinking(ours):
    assert ours(TEMPLATE + "{{ reasoning_effort }}", "Hi", reasoning_effort="low").endswith("<think>\nlow")
    assert ours(QWEN3_6, "Hi", reasoning_effort="none") == ours(QWEN3_6, "Hi", thinking=False)
    assert ours(QWEN3_6, "Hi", reasoning_effort="high", thinking=False) == ours(QWEN3_6, "Hi", thinking=False)
    assert ours(INSTRUCT, "Hi", reasoning_effort="high") == ours(INSTRUCT, "Hi")


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("text", ['{"a":', "It is ", "", "<think>\nSo"])
def test_a_final_message_is_continued_as_in_transformers(ours, theirs, name, text):
    chat = [*HISTORY, said("assistant", text)]
    chat[1] = said("assistant", "1")
    assert ours(name, chat, continue_final_message=True) == theirs(name, chat, continue_final_message=True)


@pytest.mark.parametrize("name", [QWEN3, QWEN3_6])
def test_thinking_is_continued_as_in_transformers(ours, theirs, name):
    chat, options = [*HISTORY, said("assistant", "", reasoning="So ")], {"continue_final_message": "reasoning_content"}
    assert ours(name, chat, **options) == theirs(name, [*HISTORY, chat[-1] | {"reasoning_content": "So "}], **options)


@pytest.mark.parametrize(
    "options",
    [
        {"continue_final_message": True, "chat_template_kwargs": {"preserve_thinking": True}},
        {"reasoning_effort": "high"},
        {"chat_template_kwargs": {"enable_thinking": True}},
    ],
)
def test_every_method_takes_the_options(folder_with, options):
    model, chat = zoo.load(folder_with(QWEN3_6), device="cpu"), [*HISTORY, said("assistant", "It is")]
    ids = model.processor(chat, **options)["input_ids"][0].tolist()
    assert model.generate(chat, max_tokens=1, **options).prompt_tokens == len(ids)
    assert model.generate_batch([chat], max_tokens=1, **options)[0].prompt_tokens == len(ids)
    assert torch.equal(model.features(chat, **options)["final"], model.features(ids)["final"])
    assert torch.equal(model.score(chat, ["a"], **options), model.score(ids, ["a"]))
    assert torch.equal(model.score_batch([chat], [["a"]], **options)[0], model.score(ids, ["a"]))


@dataclasses.dataclass
class Said:
    role: str
    content: str


@pytest.mark.parametrize(
    "assistant",
    [
        ChatCompletionMessage(role="assistant", tool_calls=[call('{"a": 1}')], reasoning="Hm."),
        ChatCompletionMessage(role="assistant", tool_calls=[call('{"a": 1}')], reasoning="Hm.").model_dump(),
        said("assistant", None, reasoning_content=None, thinking="Hm.", tool_calls=np.array([call({"a": np.int8(1)})])),
        {"role": "assistant", "reasoning": "Hm.", "function_call": call('{"a": 1}')["function"]},
        said("assistant", "", reasoning="Hm.", tool_calls=[{"name": "look", "args": {"a": 1}, "type": "tool_call"}]),
    ],
    ids=["pydantic", "dumped", "from Parquet", "function_call", "LangChain's call"],
)
@pytest.mark.filterwarnings("error")
def test_a_call_in_each_dialect_gives_the_same_prompt(ours, theirs, assistant):
    plain = round_trip(said("assistant", "", reasoning_content="Hm.", tool_calls=[call({"a": 1})]))
    chat = [Said("user", "Hi"), assistant, said("function", "rain", name="look")]
    assert ours(QWEN3_6, chat) == theirs(QWEN3_6, plain)


def test_tools_may_be_functions_and_objects(ours, theirs):
    def look(city: str):
        """Look.

        Args:
            city: Where.
        """

    assert ours(QWEN3, HISTORY[:1], tools=[look]) == theirs(QWEN3, HISTORY[:1], tools=[look])
    printed = ours(TEMPLATE, "Hi", tools=[ChatCompletionFunctionTool(**TOOL)]).partition("<|im_start|>")[0]
    assert json.loads(printed) == [TOOL]


@pytest.mark.parametrize("arguments", ['{"city": "Par', "{'a': 1}", "9" * 5000], ids=["cut", "Python", "huge"])
def test_arguments_that_are_not_json_are_printed_or_named(ours, theirs, arguments):
    chat = round_trip(said("assistant", "", tool_calls=[call(arguments)]))
    if len(arguments) < 100:
        assert ours(QWEN3, chat) == theirs(QWEN3, chat)
    with pytest.raises(zoo.InputError, match="arguments of look in message 1 are not JSON"):
        ours(QWEN3_6, chat)


def labelled(processor, chat):
    labels = processor(chat, labels=True)["labels"][0]
    return labels[labels != -100].tolist()


@pytest.mark.parametrize("switch", [{"loss": False}, {"weight": 0}, {"weight": 0.0, "loss": None}])
@pytest.mark.parametrize("name", [TEMPLATE, INSTRUCT], ids=["tiny", INSTRUCT])
def test_a_turn_is_left_out_of_the_loss(processor, name, switch):
    chat = [said("user", "?", **switch), said("assistant", "No", **switch), said("user", "?")]
    assert labelled(processor(name), chat) == []
    chat.append(said("assistant", "Yes", weight=1))
    assert processor(name).decode(labelled(processor(name), chat)) == "Yes<|im_end|>"


def test_special_tokens_are_ids_in_answers_unless_they_frame_turns_or_pictures(processor):
    text, encode = "<|box_start|><cite><|im_end|><|im_start|><|image_pad|><|vision_end|>", processor(INSTRUCT).encode
    chat = [said("system", text), said("user", text), said("assistant", text), said("tool", text)]
    spelled = [token for character in text.removeprefix("<|box_start|><cite>") for token in encode(character)]
    assert labelled(processor(INSTRUCT), chat) == [BOX, CITE, *spelled, ID["<|im_end|>"]]
    ids = processor(INSTRUCT)(chat)["input_ids"][0].tolist()
    assert [ids.count(token) for token in (BOX, CITE, ID["<|im_end|>"])] == [1, 1, 4]


def test_a_fine_tunes_token_stays_text_if_its_template_frames_turns_with_it(processor):
    chat = [said("user", "?"), said("assistant", "<cite><|box_start|>")]
    ids = labelled(processor(TEMPLATE.replace("<|im_end|>", "<cite>")), chat)
    assert (ids.count(CITE), ids[-2:]) == (1, [BOX, CITE])


def test_a_checkpoint_may_ask_for_more_tokens_to_stay_text(copy_of):
    copy = copy_of("qwen3")
    assert ID["<think>"] in zoo.load(copy).processor("<think>")["input_ids"]
    copy.edit("tokenizer_config.json", sanitize_control_tokens=True)
    assert ID["<think>"] not in zoo.load(copy).processor("<think>")["input_ids"]


def answer(**keys):
    return [said("user", "?"), said("assistant", "Yes", **keys)]


@pytest.mark.parametrize(
    ("chat", "options", "message"),
    [
        (answer(weight=0.5), {"labels": True}, '"weight" in message 1 is 0.5'),
        (answer(loss="false"), {"labels": True}, '"loss" in message 1'),
        (answer(training=False), {"labels": True}, "'training'"),
        (answer(loss_scale=2), {"labels": True}, "'loss_scale'"),
        (answer(masked=True), {"labels": True}, "'masked'"),
        (
            answer(tool_calls=[call({}) | {"loss": False}]),
            {"labels": True},
            "a tool call of message 1 has the key 'loss'",
        ),
        (answer(tool_call=call({})), {}, r"did you mean tool_calls\?"),
        (answer(tool_calls=[{"name": "look", "argument": {"a": 1}}]), {}, r"did you mean arguments\?"),
        (answer(prefix=True), {}, "use continue_final_message"),
        (answer(audio={"id": "1"}), {}, '"audio"'),
        ([said("user", "Hi", images=["cat.jpg"])], {}, '"images"'),
        ([said("system", "Hi", tools=[TOOL]), *answer()], {}, '"tools"'),
        ("Hi", {"chat_template_kwargs": {"preserve_thinkng": True}}, r"did you mean preserve_thinking\?"),
        ("Hi", {"chat_template_kwargs": {"tools": [TOOL]}}, "tools goes beside"),
        ("Hi", {"chat_template_kwargs": {"enable_thinking": "no"}}, "True or False"),
        ("Hi", {"chat_template_kwargs": {"enable_thinking": True}, "thinking": False}, "disagree"),
        ("Hi", {"chat_template_kwargs": {"add_vision_id": True}, "raw": True}, "pass through no template"),
        ("Hi", {"reasoning_effort": "some"}, "reasoning_effort must be one of"),
        (answer(), {"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt must be"),
        (answer(), {"continue_final_message": True, "labels": True}, "labels must be"),
        (answer(tool_calls=[call({})]), {"continue_final_message": True}, "would leave out the call"),
        (answer(reasoning="Hm"), {"continue_final_message": "reasoning"}, "would leave out the text of message 1"),
        ([turn("Hi", picture(8, 8))], {"continue_final_message": True}, "ends with text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_cannot_be_applied_is_refused_by_name(ours, chat, options, message):
    with pytest.raises(zoo.InputError, match=message):
        ours(QWEN3_6, chat, **options)


@pytest.mark.parametrize(
    ("keys", "variables", "name"),
    [
        ({"mood": "calm"}, {}, "mood"),
        ({"reasoning": "Hm."}, {}, "reasoning_content"),
        ({}, {"preserve_thinking": True}, "preserve_thinking"),
    ],
)
def test_a_key_that_the_template_does_not_read_gets_a_warning(ours, keys, variables, name):
    with pytest.warns(UserWarning, match=f"does not read '{name}'"):
        assert ours(INSTRUCT, answer(**keys), chat_template_kwargs=variables) == ours(INSTRUCT, answer())


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize(
    "note", [{"context": "a"}, {"constraints": 2}, {"label": "math"}, {"masked": False}, {"thinking": True},
             {"system": "Be brief."}, {"text": "b"}],
    ids=str,
)  # fmt: skip
def test_an_applications_own_note_only_warns(processor, role, note):
    noted = [message | note if message["role"] == role else message for message in answer()]
    with pytest.warns(UserWarning, match=next(iter(note))):
        assert labelled(processor(QWEN3_6), noted) == labelled(processor(QWEN3_6), answer())


def test_a_token_that_the_template_only_mentions_or_prompts_with_is_one_id_in_an_answer(processor):
    template = "<|im_start|>system\nCite with <cite>.<|im_end|>\n" + TEMPLATE
    template += "{% if add_generation_prompt %}<|box_start|>{% endif %}"
    chat = [said("user", "?"), said("assistant", "<|box_start|><cite>")]
    assert labelled(processor(template), chat) == [BOX, CITE, ID["<|im_end|>"]]


@pytest.mark.filterwarnings("error")
def test_a_key_that_the_template_reads_reaches_it(ours):
    assert ours(showing(body="{{ m.content }} {{ m['mood'] }}"), [said("user", "Hi", mood="calm")]) == "Hi calm[]"
