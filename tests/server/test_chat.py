"""Chat and completions through OpenAI's client."""

import json

import httpx
import openai
import pytest

import zoo
from tests.published import copy_metadata
from tests.server.running import asking, client
from tests.server.weather import ANSWER, LONG_NAME, TOO_LONG, TOOLS, Forecast, Place, call
from zoo.server.policy import Policy
from zoo.server.served import GenerationRequest, Served

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
HELLO = {"model": "tiny", "messages": asking("Hi")}


def test_parse_takes_strict_tools_and_a_typed_answer_together(scripted):
    scripted.will_say(call(), ANSWER)
    options = {"tools": [openai.pydantic_function_tool(Place, name="weather")], "response_format": Forecast}
    first, second = (client(scripted.url).chat.completions.parse(**HELLO, **options).choices[0] for _ in range(2))
    assert first.message.tool_calls[0].function.parsed_arguments == Place(city="Oslo")
    assert (second.message.parsed, second.finish_reason) == (Forecast(degrees=7), "stop")


def test_long_arguments_stream_and_add_up_to_the_whole(scripted):
    scripted.will_say(f"Wait.\n{call(LONG_NAME)}\n{call()}")
    with client(scripted.url).chat.completions.stream(**HELLO, tools=TOOLS) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        message = stream.get_final_completion().choices[0].message
    assert sum(event.index == 0 for event in deltas) > 20
    assert [json.loads(own.function.arguments)["city"] for own in message.tool_calls] == [LONG_NAME, "Oslo"]
    assert message.content == "Wait."


def test_a_streamed_call_that_is_cut_off_is_not_sent_again_as_text(scripted):
    scripted.will_say(call(LONG_NAME))
    choices = [
        x.choices[0]
        for x in client(scripted.url).chat.completions.create(**HELLO, tools=TOOLS, max_tokens=300, stream=True)
    ]
    arguments = "".join(own.function.arguments for choice in choices for own in choice.delta.tool_calls or ())
    assert arguments.startswith('{"city": "Llanfair Llanfair')
    assert (any(choice.delta.content for choice in choices), choices[-1].finish_reason) == (False, "length")


def test_logprobs_leave_out_a_stop_string_that_repeats_the_content(scripted):
    scripted.will_say("aaaab")
    (choice,) = client(scripted.url).chat.completions.create(**HELLO, logprobs=True, stop="aab").choices
    assert choice.message.content == "".join(entry.token for entry in choice.logprobs.content) == "aa"


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_those_of_the_content_alone(scripted, stream):
    scripted.will_say("<think>\nHm\n</think>\n\nYés")
    answer = client(scripted.url).chat.completions.create(**HELLO, logprobs=True, stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert [entry.bytes for entry in entries] == [[byte] for byte in "Yés".encode()]


def test_a_completion_echoes_and_scores_its_prompt_and_always_lists_the_sampled_token(scripted):
    api, ids = client(scripted.url), scripted.model.processor.encode("Hello")
    expected = scripted.model.generate(ids, prompt_logprobs=True, logprobs=True, max_tokens=6, temperature=5, seed=1)
    options = {"model": "tiny", "prompt": ids, "echo": True, "logprobs": 1}
    (choice,) = api.completions.create(max_tokens=6, temperature=5, seed=1, **options).choices
    assert choice.text == "Hello" + expected.text
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.prompt_logprobs[1:] + expected.logprobs, 1e-4)
    assert all(
        token in top for token, top in zip(choice.logprobs.tokens[1:], choice.logprobs.top_logprobs[1:], strict=True)
    )
    only_scored = api.completions.create(max_tokens=0, **options)
    assert (only_scored.choices[0].logprobs.text_offset, only_scored.usage.completion_tokens) == ([0, 1, 2, 3, 4], 0)


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 1.5}, {"logit_bias": {"70": 5}}, {"stop_token_ids": [70], "logit_bias": {"70": 100}},
        {"min_tokens": 4, "logit_bias": {"258": 100}}, {"top_p": 0},
        {"thinking_token_budget": 3, "chat_template_kwargs": {"enable_thinking": True}},
    ],
    ids=lambda options: next(iter(options)),
)  # fmt: skip
def test_sampling_and_token_ids_equal_the_library(scripted, options):
    options = {"max_tokens": 20, "seed": 0, "temperature": 0.3, **options}
    expected = scripted.model.generate("Hi", **options)
    answer = client(scripted.url).chat.completions.create(**HELLO, extra_body=options | {"return_token_ids": True})
    assert (answer.prompt_token_ids, answer.choices[0].token_ids) == (expected.prompt_token_ids, expected.tokens)


@pytest.mark.parametrize(
    "form",
    [{"guided_regex": "ja"}, {"guided_choice": ["ja"]}, {"structured_outputs": {"regex": "ja"}},
     {"structured_outputs": {"choice": ["ja"]}}],
)  # fmt: skip
def test_regex_and_choices_are_taken_as_vllm_takes_them(scripted, form):
    assert client(scripted.url).chat.completions.create(**HELLO, extra_body=form).choices[0].message.content == "ja"


def test_what_openai_takes_and_ignores_changes_no_reply(scripted):
    api, talk = client(scripted.url), [*asking("Hi"), {"role": "assistant", "content": "No."}, *asking("Please")]
    expected = api.chat.completions.create(model="tiny", messages=talk, max_tokens=5)
    talk[1]["content"] = [{"type": "refusal", "refusal": "No."}]
    answer = api.chat.completions.create(
        model="tiny", messages=talk, max_tokens=5, stop="", verbosity="low", prompt_cache_retention="24h",
        extra_body={"client_metadata": {"a": "b"}, "stream_options": {"anything": True}},
        prediction={"type": "content", "content": "Yes"},
    )  # fmt: skip
    assert answer.choices == expected.choices
    assert api.models.retrieve("any").id == "any"


@pytest.mark.parametrize("length", [len(TOO_LONG), 20_000, 400_000])
def test_a_prompt_of_any_excess_length_gets_the_code_that_clients_know(scripted, length):
    api, text = client(scripted.url), "x" * length
    for ask in (
        lambda: api.chat.completions.create(model="tiny", messages=asking(text)),
        lambda: api.completions.create(model="tiny", prompt=["a", text]),
        lambda: api.completions.create(model="tiny", prompt=[1] * length),
        lambda: api.responses.create(model="tiny", input=text),
        lambda: api.embeddings.create(model="tiny", input=[1] * length),
    ):
        with pytest.raises(openai.BadRequestError) as raised:
            ask()
        assert raised.value.code == "context_length_exceeded"
        assert raised.value.body["message"].startswith("the prompt is too long")


@pytest.mark.parametrize("quoted", [True, False])
def test_an_integer_of_thousands_of_digits_is_the_clients_error(scripted, quoted):
    arguments = '{"a": %s}' % ("9" * 5000)
    past = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "ARGUMENTS"}}]}
    body = json.dumps({"messages": [*asking("Hi"), past, *asking("Go")]})
    body = body.replace('"ARGUMENTS"', json.dumps(arguments) if quoted else arguments)
    response = httpx.post(f"{scripted.url}/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, None)


def test_a_call_that_was_cut_off_can_go_back_to_a_template_that_needs_a_mapping(metadata, tmp_path):
    copy_metadata(metadata("Qwen3.5-0.8B"), tmp_path)
    model = zoo.from_config(tmp_path, device="meta", num_layers=1)
    cut_off = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": '{"what": "the sk'}}]}
    request = GenerationRequest(None, {}, [*asking("Hi"), cut_off, *asking("Go")])
    (prompt,) = Served(model, "tiny", Policy(), {}).prepare(request).prompts
    assert "<parameter=what>\nthe sk\n</parameter>" in model.processor.decode(prompt.ids)
