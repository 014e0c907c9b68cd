import httpx
import pytest

import zoo
from tests.server.running import asking, data_url, thread
from tests.tiny import picture

URL = data_url(picture(32, 48))
FRAMES = "data:video/jpeg;base64," + ",".join([URL.partition(",")[2]] * 4)


@pytest.fixture(scope="module")
def ask(checkpoint):
    """The response to one part, from a server that takes 10,000 pixels in a request."""
    with thread(zoo.load(checkpoint("qwen3_vl"), device="cpu"), max_request_pixels=10_000) as url:
        yield lambda part, **body: httpx.post(
            f"{url}/chat/completions", json={"messages": asking(part), "max_tokens": 1, **body}, timeout=120
        )


def prompt_tokens(response):
    return response.json()["usage"]["prompt_tokens"]


def test_options_inside_a_url_are_applied(ask):
    whole, small = (ask({"image_url": {"url": URL, **options}}) for options in ({}, {"max_pixels": 384}))
    assert prompt_tokens(whole) - prompt_tokens(small) == 24 - 6
    whole, small = (
        ask({"video_url": {"url": FRAMES, "sample_fps": 1, **options}})
        for options in ({}, {"resized_height": 16, "resized_width": 24})
    )
    assert prompt_tokens(whole) - prompt_tokens(small) == 2 * (24 - 6)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"image_url": {"url": URL, "min_pixels": 1e9}}, "limit of 10,000 pixels"),
        ({"image": URL, "resized_height": 800, "resized_width": 800}, "limit of 10,000 pixels"),
        ({"video": FRAMES, "sample_fps": 1, "min_pixels": 5000}, "limit of 10,000 pixels"),
        ({"image_pil": "a.png"}, "send a data URL"),
        ({"image": {"path": "a.png"}}, "send a data URL"),
        ({"video": [["a.png", "b.png"], {"fps": 1}]}, "send a data URL"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_every_form_of_part_is_held_to_the_servers_limits(ask, part, message):
    response = ask(part)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
