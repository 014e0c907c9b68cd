import socket
import time

import httpx
import openai
import pytest
from click.testing import CliRunner
from PIL import Image

import zoo
from tests import tiny
from tests.generation.test_tools import TOOLS
from tests.server.running import asking, client, data_url, image_part, thread, unread_request, until
from tests.tiny import saying
from zoo.cli import main, serve
from zoo.parallel.team import Team

CHAT = {"messages": asking("Hi"), "max_tokens": 2}


def refusal(response):
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.status_code, response.json()["error"]["message"]


@pytest.fixture(scope="module")
def url(checkpoint):
    with thread(zoo.load(checkpoint("qwen3_vl"), device="cpu"), max_body=200_000, max_request_pixels=3000) as url:
        yield url


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"messages": []}, 400, "messages"), ({"messages": "Hi"}, 400, "messages"),
            ({"messages": [{"role": "x"}]}, 400, "role"),
        ({"temperature": -1}, 400, "temperature"), ({"max_tokens": "9"}, 400, "max_tokens"), ({"n": 99}, 400, "n:"),
        ({"frequency_penalty": 3}, 400, "frequency_penalty"), ({"top_logprobs": 21}, 400, "logprobs"),
        ({"stop": ["a"] * 17}, 400, "stop"), ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, 400, "response_format"), ({"reasoning_effort": "x"}, 400, "effort"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": False}}}, 400, "json_schema"),
        ({"messages": asking("x" * 30_000)}, 400, "far longer"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, 400, "json_schema"),
        ({"messages": asking("x" * 2000)}, 400, "context"), ({"messages": asking("x" * 99_000)}, 400, "context"),
        ({"messages": asking("x" * 300_000)}, 413, "--max-body"),
        ({"messages": asking(image_part("data:image/png;base64,AAAA"))}, 400, "not a picture"),
        ({"messages": asking(image_part(data_url(Image.new("1", (9000, 9000)))))}, 400, "3,000 pixels"),
        ({"messages": asking(*[image_part(data_url(Image.new("1", (40, 40))))] * 2)}, 400, "3,000 pixels"),
        ({"messages": asking(*[image_part("data:,")] * 33)}, 400, "may have 32"),
    ],
    ids=lambda value: str(value)[:40],
)  # fmt: skip
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_a_4xx_in_openais_shape(url, changes, status, message, stream):
    found = refusal(httpx.post(f"{url}/chat/completions", json={**CHAT, "stream": stream, **changes}))
    assert found[0] == status
    assert message in found[1]


def test_bad_bodies_routes_and_origins(url):
    for content, status in ((b"{", 400), (b"\xff", 400), (b"[" * 9000, 400), (iter([b" " * 9999] * 30), 413)):
        assert refusal(httpx.post(f"{url}/completions", content=content))[0] == status
    assert [refusal(httpx.get(f"{url}/{route}"))[0] for route in ("nothing", "completions")] == [404, 405]
    for origin, status in (("http://site.example", 403), ("null", 403), ("http://localhost:3000", 200)):
        assert httpx.post(f"{url}/chat/completions", json=CHAT, headers={"Origin": origin}).status_code == status
    assert httpx.post(f"{url}/chat/completions", json={**CHAT, "user": "me", "frequency_penalty": 0.0}).is_success


def test_media_comes_only_from_data_urls_unless_a_flag_allows_more(vision_model, hub, tmp_path):
    (inside := tmp_path / "open").mkdir()
    for path in (inside / "a.png", tmp_path / "secret.png"):
        tiny.picture(8, 8).save(path)
    (inside / "link.png").symlink_to(tmp_path / "secret.png")
    hub.repositories["my/pictures"] = inside
    local, remote = [str(inside / "a.png"), (inside / "a.png").as_uri()], [f"{hub.url}/my/pictures/resolve/main/a.png"]
    never = [
        str(tmp_path / "secret.png"),
        str(inside / "../secret.png"),
        str(inside / "link.png"),
        str(inside / "none"),
    ]
    for policy, allowed in (({}, []), ({"allow_files": [inside]}, local), ({"allow_urls": True}, remote)):
        with thread(vision_model, **policy) as url:
            for source in local + remote + never:
                for part in (image_part(source), {"type": "video", "video": [source] * 2, "times": [0, 1]}):
                    response = httpx.post(f"{url}/chat/completions", json={**CHAT, "messages": asking(part)})
                    assert response.is_success if source in allowed else "send a data URL" in refusal(response)[1]
        assert bool(hub.requests) == (allowed == remote)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_and_a_client_that_leaves_frees_its_cache(text_model, stream):
    text_model.layers[0].register_forward_hook(lambda *_: time.sleep(0.1))
    with thread(text_model, max_queue=1) as url:
        with unread_request(url, {**CHAT, "max_tokens": 900, "ignore_eos": True, "stream": stream}):
            until(lambda: text_model._driver.engine.pool.pages.in_use)
            assert refusal(httpx.post(f"{url}/chat/completions", json=CHAT))[0] == 429
        until(lambda: not text_model._driver.engine.pool.pages.in_use)
        assert httpx.post(f"{url}/chat/completions", json=CHAT).is_success


@pytest.mark.parametrize("stream", [False, True])
def test_a_failing_step_is_an_error_for_its_client_and_the_server_goes_on(text_model, stream):
    with thread(text_model) as url:
        with (
            text_model.layers[0].register_forward_hook(lambda *_: 1 / 0),
            pytest.raises(openai.APIError, match="log says why"),
        ):
            list(client(url).chat.completions.create(model="tiny", stream=stream, **CHAT))
        assert client(url).chat.completions.create(model="tiny", **CHAT).choices


def test_reasoning_is_apart_in_chat_and_stays_in_a_completion(checkpoint):
    def say(call):
        with thread(saying(zoo.load(checkpoint("qwen3")), "<think>\nHm\n</think>\n\nYes<|im_end|>")) as url:
            return call(client(url))

    message = say(lambda api: api.chat.completions.create(model="tiny", messages=asking("Hi"))).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm", "Yes")
    assert (
        say(lambda api: api.completions.create(model="tiny", prompt="Hi")).choices[0].text
        == "<think>\nHm\n</think>\n\nYes"
    )


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "look"}}])
def test_a_call_can_be_forced_and_be_the_only_one(text_model, choice):
    call = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
    with thread(saying(text_model, f"{call}\n{call}")) as url:
        answer = client(url).chat.completions.create(
            model="tiny", messages=asking("Hi"), tools=TOOLS, tool_choice=choice, parallel_tool_calls=False
        )
    assert (answer.choices[0].finish_reason, answer.choices[0].message.tool_calls[0].function.name) == (
        "tool_calls",
        "look",
    )


def test_a_port_in_use_is_named_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(main, ["serve", "no such model", f"--port={taken.getsockname()[1]}"])
    assert "try another --port" in result.stderr


def test_a_server_on_a_cpu_bounds_its_cache_unless_a_flag_does(checkpoint, monkeypatch):
    def fill_cache(*flags):
        arguments = [str(checkpoint("qwen3")), "--device=cpu", *flags]
        options = main.commands["serve"].make_context("serve", arguments).params
        model = serve._load(options.pop("source"), options, Team())
        return model(tiny.random_ids(4, 200), cache=model.new_cache())

    monkeypatch.setattr(serve, "total_memory", lambda: 200_000)
    with pytest.raises(zoo.CacheFullError, match="cache_memory"):
        fill_cache()
    assert fill_cache("--cache-memory=100MB").logits.shape[:2] == (4, 200)
