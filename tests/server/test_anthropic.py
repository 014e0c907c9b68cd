"""/v1/messages through Anthropic's client."""

import anthropic
import httpx
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests import tiny
from tests.server.running import asking, data_url, image_part, root_of, thread
from tests.server.weather import ANSWER, FUNCTION, LONG_NAME, TOO_LONG, Forecast, call

TOOLS = [{"name": "weather", "input_schema": FUNCTION["parameters"]}]
HELLO = {"model": "tiny", "max_tokens": 900, "messages": [{"role": "user", "content": "Hi"}]}


def client(url, key="none"):
    return anthropic.Anthropic(base_url=root_of(url), api_key=key, max_retries=0, timeout=120)


def test_text_and_pictures_give_the_librarys_reply_and_count(scripted):
    picture = data_url(tiny.picture(16, 24))
    talk = [{"role": "system", "content": "Be brief."}, *asking(image_part(picture), "Hi")]
    expected = scripted.model.generate(talk, max_tokens=9)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": picture.split(",")[1]}}
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    request = {"model": "tiny", "system": system, "messages": asking(image, "Hi")}
    keep_all = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    answer = client(scripted.url).messages.create(max_tokens=9, extra_body=keep_all, **request)
    assert (answer.content[0].text, answer.stop_reason, answer.usage.output_tokens) == (expected.text, "max_tokens", 9)
    assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == expected.prompt_tokens
    assert client(scripted.url).messages.count_tokens(**request).input_tokens == expected.prompt_tokens


def test_thinking_a_call_and_its_result_make_a_round_trip(scripted):
    scripted.will_say(f"Hm\n</think>\n\nWait.\n{call()}", ANSWER)
    api = client(scripted.url)
    first = api.messages.create(**HELLO, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 50})
    thinking, text, use = first.content
    assert (thinking.thinking, text.text, use.input, first.stop_reason) == ("Hm", "Wait.", {"city": "Oslo"}, "tool_use")
    assert scripted.settings.thinking_token_budget == 50
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "Cold"}]}
    messages = [*HELLO["messages"], {"role": "assistant", "content": first.content}, result]
    second = api.messages.parse(**HELLO | {"messages": messages}, tools=TOOLS, output_format=Forecast)
    assert (second.parsed_output, second.stop_reason) == (Forecast(degrees=7), "end_turn")
    turns = 'assistant\nWait.[thought Hm][called weather {"city": "Oslo"}]<|im_end|>\n<|im_start|>tool\nCold'
    assert turns in scripted.prompts[1]


def test_every_event_has_the_clients_type_and_they_add_up_to_the_message(scripted):
    reply = f"<think>Hm</think>Wait.\n{call(LONG_NAME)}"
    scripted.will_say(reply, reply, reply)
    request = HELLO | {"tools": TOOLS}
    lines = httpx.post(f"{scripted.url}/messages", json=request | {"stream": True}, timeout=60).text.splitlines()
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    events = [adapter.validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert sum(event.type == "content_block_delta" and event.index == 2 for event in events) > 20
    whole = Message.model_validate(httpx.post(f"{scripted.url}/messages", json=request, timeout=60).json())
    with client(scripted.url).messages.stream(**request) as stream:
        gathered = stream.get_final_message()
    for message in (whole, gathered):
        thinking, text, use = message.content
        assert (thinking.thinking, text.text, use.input) == ("Hm", "Wait.", {"city": LONG_NAME})
    assert gathered.usage.output_tokens == whole.usage.output_tokens


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "rest"}]
)
def test_a_call_can_be_forced_from_random_weights(scripted, choice):
    tools = [{"name": "rest", "input_schema": {"type": "object", "properties": {}}}]
    (use,) = client(scripted.url).messages.create(**HELLO, tools=tools, tool_choice=choice).content
    assert (use.name, use.input) == ("rest", {})


def test_a_last_message_of_the_assistant_is_continued_up_to_a_stop_sequence(scripted):
    scripted.will_say(" two; three")
    messages = [*HELLO["messages"], {"role": "assistant", "content": "One,"}]
    answer = client(scripted.url).messages.create(**HELLO | {"messages": messages}, stop_sequences=[";"])
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (" two", "stop_sequence", ";")
    assert scripted.prompts[0].endswith("assistant\nOne,")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"messages": asking(TOO_LONG)}, "prompt is too long"), ({"messages": []}, "messages"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0"),
        ({"container": "box"}, "container is not supported"),
        ({"messages": asking({"type": "image", "source": {"type": "url", "url": "/a.png"}})}, "send a data URL"),
    ],
)  # fmt: skip
def test_errors_have_anthropics_shape(scripted, changes, message):
    with pytest.raises(anthropic.BadRequestError, match=message) as raised:
        client(scripted.url).messages.create(**HELLO | changes)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_failing_step_ends_a_stream_with_an_error(scripted):
    with (
        scripted.model.layers[0].register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(anthropic.APIError, match="log"),
    ):
        list(client(scripted.url).messages.create(**HELLO, stream=True))


def test_the_key_is_taken_from_anthropics_header(text_model):
    with thread(text_model, api_key="secret") as url:
        assert [card.id for card in client(url, "secret").models.list()] == ["tiny"]
        with pytest.raises(anthropic.AuthenticationError):
            client(url, "wrong").messages.create(**HELLO)
