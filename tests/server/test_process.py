"""OpenAI's own client against a server process."""

import base64
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import jsonschema
import openai
import pytest

import zoo
from tests import clips, tiny
from tests.generation.test_tools import SCHEMA
from tests.server.running import asking, client, data_url, image_part, process

PICTURE = tiny.picture(16, 24)
GREEDY = {"model": "tiny", "max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def served(checkpoint):
    with process(checkpoint("qwen3_5"), "--api-key=secret", "--name=tiny", "--speculate=ngram") as (url, child):
        yield client(url, "secret"), child


@pytest.fixture(scope="module")
def model(checkpoint):
    return zoo.load(checkpoint("qwen3_5"), device="cpu")


def test_chat_streaming_pictures_and_video_equal_the_library(served, model, tmp_path):
    api, _ = served
    video = "data:video/mp4;base64," + base64.b64encode(clips.write(tmp_path / "a.mp4", 8).read_bytes()).decode()
    filmed = asking({"type": "video_url", "video_url": {"url": video}, "num_frames": 2, "max_pixels": 256}, "Hi")
    for messages in (asking("Hi"), asking(image_part(data_url(PICTURE)), "Hi"), filmed):
        expected = model.generate(messages, max_tokens=12)
        whole = api.chat.completions.create(messages=messages, **GREEDY)
        assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
            expected.text,
            expected.finish_reason,
        )
        *chunks, last = api.chat.completions.create(
            messages=messages, stream=True, stream_options={"include_usage": True}, **GREEDY
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
        assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
            "assistant",
            expected.finish_reason,
        )
        assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (
            expected.prompt_tokens,
            len(expected.tokens),
        )
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_completions_choices_logprobs_and_schemas(served, model):
    api, _ = served
    expected = model.generate_batch(["One", "Two"], raw=True, max_tokens=12, logprobs=2)
    answer = api.completions.create(prompt=["One", "Two"], logprobs=2, **GREEDY)
    for choice, reply in zip(answer.choices, expected, strict=True):
        assert (choice.text, choice.logprobs.token_logprobs) == (reply.text, pytest.approx(reply.logprobs, abs=1e-4))
    assert (
        "".join(chunk.choices[0].text for chunk in api.completions.create(prompt="One", stream=True, **GREEDY))
        == expected[0].text
    )
    form = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
    answer = api.chat.completions.create(
        model="any",
        messages=asking("Hi"),
        response_format=form,
        n=3,
        seed=0,
        temperature=1,
        logprobs=True,
        top_logprobs=2,
    )
    assert len({choice.message.content for choice in answer.choices}) == 3
    for choice in answer.choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert len(choice.logprobs.content[0].top_logprobs) == 2


def test_the_key_guards_everything_but_health(served):
    api, _ = served
    assert [card.id for card in api.models.list()] == [api.models.retrieve("tiny").id] == ["tiny"]
    stranger = api.with_options(api_key="wrong")
    for call in (stranger.models.list, lambda: stranger.completions.create(prompt="a", **GREEDY)):
        with pytest.raises(openai.AuthenticationError):
            call()
    assert httpx.get(str(api.base_url).replace("v1/", "health")).json()["status"] == "ok"


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs a machine with /proc")
def test_200_requests_from_16_clients_some_leaving_midway(served, model):
    api, child = served
    prompts = [
        asking(*[image_part(data_url(PICTURE))] * (not i % 3), f"Question {i}. " * (1 + i % 4)) for i in range(50)
    ]
    expected = model.generate_batch(prompts, max_tokens=12)

    def ask(seed):
        index, manner = random.Random(seed).randrange(len(prompts)), seed % 4
        if manner < 2:
            return (
                api.chat.completions.create(messages=prompts[index], **GREEDY).choices[0].message.content
                == expected[index].text
            )
        endless = {"max_tokens": 900, "extra_body": {"ignore_eos": True}} if manner == 3 else {}
        with api.chat.completions.create(messages=prompts[index], stream=True, **GREEDY | endless) as stream:
            if endless:
                return bool(next(stream))
            return "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected[index].text

    def resident_after(seeds):
        with ThreadPoolExecutor(16) as clients:
            assert all(clients.map(ask, seeds))
        time.sleep(0.3)
        assert httpx.get(str(api.base_url).replace("v1/", "health")).json()["requests"] == 0
        return int(Path(f"/proc/{child.pid}/statm").read_text().split()[1]) * 4096

    warm = resident_after(range(100))
    assert resident_after(range(100, 300)) < warm + 20e6


def test_a_tool_round_trip_with_a_model_trained_to_call(copy_of, tmp_path):
    import torch

    tools = [
        {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}
    ]
    written = "<tool_call>\n<function=add>\n<parameter=a>\n7\n</parameter>\n</function>\n</tool_call>"
    calls = "{% for c in message.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
    calls += "{% for k, v in c.function.arguments | items %}"
    calls += "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}"
    template = tiny.TEMPLATE.replace("{{- '<|im_end|>", calls + "{{- '<|im_end|>")
    model = zoo.load(
        copy_of("qwen3").edit("tokenizer_config.json", chat_template=template), device="cpu"
    ).requires_grad_()
    talk = [
        *asking("Go"),
        {"role": "assistant", "content": written},
        {"role": "tool", "content": "8"},
        {"role": "assistant", "content": "It is 8."},
    ]
    batch, optimizer = model.processor([talk], tools=tools, labels=True), torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(80):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    model.save(tmp_path / "caller")

    with process(tmp_path / "caller") as (url, _):
        options, messages = {"model": "caller", "tools": tools, "max_tokens": 120}, asking("Go")
        with client(url).chat.completions.stream(messages=messages, **options) as stream:
            streamed = stream.get_final_completion().choices[0]
        first = client(url).chat.completions.create(messages=messages, **options).choices[0]
        for choice in (first, streamed):
            (call,) = choice.message.tool_calls
            assert (choice.finish_reason, call.function.name, call.function.arguments) == (
                "tool_calls",
                "add",
                '{"a": 7}',
            )
        messages += first.message, {"role": "tool", "tool_call_id": call.id, "content": "8"}
        assert (
            client(url).chat.completions.create(messages=messages, **options).choices[0].message.content == "It is 8."
        )
