"""No client can take the server from the others, and a server that stops tells each of them."""

import asyncio
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests import clips, tiny
from tests.server.running import (
    asking,
    data_url,
    open_requests,
    process,
    thread,
    unread_request,
    until,
)  # fmt: skip
from zoo.inputs.patches import Patcher
from zoo.inputs.pictures import MediaLimits
from zoo.server.protocols.logprobs import TokenWriter

CHAT = {"messages": asking("Hi"), "max_tokens": 2}
ENDLESS = CHAT | {"max_tokens": 10**6, "ignore_eos": True}


def test_a_browser_is_let_in_only_from_the_origins_that_are_named(text_model):
    def preflight(url, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
        return httpx.options(f"{url}/chat/completions", headers=headers).headers.get("access-control-allow-origin")

    with thread(text_model) as url:
        assert preflight(url, "https://app.example") is None
    with thread(text_model, allowed_origins=["https://app.example"]) as url:
        for origin, allowed, status in (("https://app.example",) * 2 + (200,), ("https://other.example", None, 403)):
            response = httpx.post(f"{url}/chat/completions", json=CHAT, headers={"Origin": origin})
            assert (preflight(url, origin), response.headers.get("access-control-allow-origin")) == (allowed, allowed)
            assert response.status_code == status


def test_streams_that_are_never_read_time_out(text_model):
    wordy = ENDLESS | {"stream": True, "n": 8, "logprobs": True, "top_logprobs": 20}
    with (
        thread(text_model, max_queue=2, send_timeout=0.2) as url,
        unread_request(url, wordy),
        unread_request(url, wordy),
    ):
        until(lambda: open_requests(url) == 2)
        assert httpx.post(f"{url}/chat/completions", json=CHAT).status_code == 429
        until(lambda: not open_requests(url))
        assert httpx.post(f"{url}/chat/completions", json=CHAT).is_success
    tiny.assert_nothing_held(text_model)


def test_a_small_request_gets_its_turn_beside_one_that_fills_the_batch(text_model):
    text_model.layers[0].register_forward_hook(lambda *_: time.sleep(0.05))
    with thread(text_model) as url, unread_request(url, ENDLESS | {"n": 32}):
        until(lambda: text_model._driver.count_requests(started=True) == 32)
        assert httpx.post(f"{url}/chat/completions", json=CHAT, timeout=20).is_success
        assert open_requests(url) == 1


def test_a_client_cannot_lift_the_caps(vision_model):
    picture = data_url(tiny.picture(64, 64))
    with thread(vision_model, max_request_tokens=40, media=MediaLimits(10**6, frame_pixels=256, frames=4)) as url:

        def ask(part, **body):
            return httpx.post(f"{url}/chat/completions", json=CHAT | {"messages": asking(part)} | body).json()

        assert ask("Hi", n=4, max_tokens=10**6, ignore_eos=True)["usage"]["completion_tokens"] == 40
        small, lifted = (ask({"image": picture, "max_pixels": pixels})["usage"] for pixels in (256, 1e8))
        assert lifted["prompt_tokens"] == small["prompt_tokens"]
        for options in ({"min_pixels": 4096}, {"resized_height": 64, "resized_width": 64}):
            assert "--max-pixels" in ask({"image": picture, **options})["error"]["message"]
        assert "--max-frames" in ask({"video": [picture] * 6, "sample_fps": 1})["error"]["message"]


def test_a_clip_is_not_decoded_further_once_its_client_has_left(vision_model, tmp_path, monkeypatch):
    scaled, resize = [], Patcher._resize
    monkeypatch.setattr(Patcher, "_resize", lambda *given: (scaled.append(1), time.sleep(0.05), resize(*given))[-1])
    part = {"video": str(clips.write(tmp_path / "a.mp4", 60)), "num_frames": 60}
    with thread(vision_model, allow_files=[tmp_path]) as url:
        with unread_request(url, CHAT | {"messages": asking(part)}):
            until(lambda: scaled)
        until(lambda: not open_requests(url))
        count = len(scaled)
        time.sleep(0.3)
        assert len(scaled) <= count + 1 < 60


def test_a_large_response_is_not_built_on_the_event_loop(text_model, monkeypatch):
    loops, entry = set(), TokenWriter.entry
    monkeypatch.setattr(TokenWriter, "entry", lambda *given: loops.add(asyncio._get_running_loop()) or entry(*given))
    with thread(text_model) as url:
        assert httpx.post(f"{url}/chat/completions", json=CHAT | {"n": 4, "top_logprobs": 20}).is_success
    assert loops == {None}


def test_sigterm_lets_short_requests_end_and_tells_the_others_in_their_protocols(copy_of):
    checkpoint = copy_of("qwen3").edit(max_position_embeddings=10**6)
    with process(checkpoint.folder, "--shutdown-timeout=3", "--max-request-tokens=10000000") as (url, child):

        def post(route, **body):
            return httpx.post(f"{url}/{route}", json=body, timeout=60)

        with ThreadPoolExecutor(8) as clients:
            whole = clients.submit(post, "chat/completions", **ENDLESS)
            stream = clients.submit(post, "chat/completions", **ENDLESS, stream=True)
            messages = clients.submit(post, "messages", **ENDLESS, stream=True)
            responses = clients.submit(
                post, "responses", input="Hi", max_output_tokens=10**6, ignore_eos=True, stream=True
            )
            until(lambda: open_requests(url) == 4)
            with httpx.stream(
                "POST", f"{url}/chat/completions", json=ENDLESS | {"max_tokens": 40, "stream": True}
            ) as short:
                child.send_signal(signal.SIGTERM)
                assert short.read().endswith(b"data: [DONE]\n\n")

        def last_event(future):
            return json.loads(future.result().text.rpartition("data: ")[2])

        assert (whole.result().status_code, whole.result().json()["error"]["code"]) == (503, "shutting_down")
        assert last_event(stream)["error"]["code"] == "shutting_down"
        assert last_event(messages)["error"]["type"] == "overloaded_error"
        assert last_event(responses)["type"] == "response.failed"
        child.wait(30)
