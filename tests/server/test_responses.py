"""/v1/responses through OpenAI's client."""

import json

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests import tiny
from tests.server.running import asking, client, data_url, image_part
from tests.server.weather import ANSWER, FUNCTION, LONG_NAME, Forecast, call

TOOLS = [{"type": "function", "strict": False, **FUNCTION}]


def test_text_and_pictures_give_the_reply_of_chat(scripted):
    api, picture = client(scripted.url), data_url(tiny.picture(16, 24))
    messages = [{"role": "system", "content": "Be brief."}, *asking(image_part(picture), "Hi")]
    expected = api.chat.completions.create(model="tiny", messages=messages, max_tokens=9)
    content = [{"type": "input_image", "image_url": picture, "detail": "auto"}, {"type": "input_text", "text": "Hi"}]
    answer = api.responses.create(
        model="tiny", instructions="Be brief.", input=[{"role": "user", "content": content}], max_output_tokens=9
    )
    assert (answer.output_text, answer.usage.total_tokens) == (
        expected.choices[0].message.content,
        expected.usage.total_tokens,
    )
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_reasoning_calls_and_their_results_go_back_as_items(scripted):
    scripted.will_say(f"Hm\n</think>\n\nWait.\n{call()}", ANSWER)
    api, items = client(scripted.url), [{"role": "user", "content": "Hi"}]
    first = api.responses.create(model="tiny", input=items, tools=TOOLS, reasoning={"effort": "low", "summary": "auto"})
    thinking, text, called = first.output
    assert (thinking.content[0].text, text.content[0].text, called.arguments) == ("Hm", "Wait.", '{"city": "Oslo"}')
    assert first.usage.output_tokens_details.reasoning_tokens == 4
    items += [*first.output, {"type": "function_call_output", "call_id": called.call_id, "output": "Cold"}]
    second = api.responses.parse(model="tiny", input=items, tools=TOOLS, text_format=Forecast)
    assert second.output_parsed == Forecast(degrees=7)
    turns = 'assistant\nWait.[thought Hm][called weather {"city": "Oslo"}]<|im_end|>\n<|im_start|>tool\nCold'
    assert turns in scripted.prompts[1]


def test_every_event_has_the_clients_type_and_they_add_up_to_the_response(scripted):
    reply = f"<think>Hm</think>Wait.\n{call(LONG_NAME)}"
    scripted.will_say(reply, reply, reply)
    request = {"model": "tiny", "input": "Hi", "tools": TOOLS, "include": ["message.output_text.logprobs"]}
    lines = httpx.post(f"{scripted.url}/responses", json=request | {"stream": True}, timeout=60).text.splitlines()
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [f"event: {event.type}" for event in events] == [line for line in lines if line.startswith("event: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert len(deltas) > 20
    whole = Response.model_validate(httpx.post(f"{scripted.url}/responses", json=request, timeout=60).json())
    with client(scripted.url).responses.stream(**request) as stream:
        gathered = stream.get_final_response()
    for response in (whole, gathered, events[-1].response):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
        assert response.output[2].arguments == "".join(deltas) == json.dumps({"city": LONG_NAME})
        assert "".join(entry.token for entry in response.output[1].content[0].logprobs) == "Wait."


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"), ({"store": True}, "store"),
        ({"conversation": "conv_1"}, "conversation"), ({"background": True}, "background"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"), ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"truncation": "auto"}, "truncation"), ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "1"}]}]}, "input_file"),
    ],
)  # fmt: skip
def test_stored_state_and_built_in_tools_are_refused_by_name(scripted, options, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client(scripted.url).responses.create(**{"model": "tiny", "input": "Hi", **options})


def test_a_response_cannot_be_fetched_again(scripted):
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        client(scripted.url).responses.retrieve("resp_1")


def test_a_failing_step_ends_a_stream_with_a_failed_response(scripted):
    with scripted.model.layers[0].register_forward_hook(lambda *_: 1 / 0):
        *_, last = client(scripted.url).responses.create(model="tiny", input="Hi", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
