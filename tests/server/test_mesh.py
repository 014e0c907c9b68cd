"""`zoo serve` under torchrun."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

import zoo
from tests import tiny
from tests.server.running import asking, client, data_url, image_part, open_requests, process, unread_request, until


@pytest.mark.slow
def test_two_ranks_answer_as_one_process_does(checkpoint):
    model = zoo.load(checkpoint("qwen3_5_moe"), device="cpu")
    prompts = [
        asking(*[image_part(data_url(tiny.picture(16, 24)))] * (i % 2), f"Question {i}. " * i) for i in range(1, 9)
    ]
    with process(checkpoint("qwen3_5_moe"), ranks=2) as (url, _):
        api = client(url)

        def chat(messages, **options):
            return api.chat.completions.create(model="tiny", messages=messages, max_tokens=12, **options).choices[0]

        abandoned = {"messages": prompts[0], "ignore_eos": True, "stream": True, "temperature": 1}
        with unread_request(url, abandoned), ThreadPoolExecutor(4) as clients:
            texts = [choice.message.content for choice in clients.map(chat, prompts)]
        assert texts == [reply.text for reply in model.generate_batch(prompts, max_tokens=12)]
        with pytest.raises(openai.BadRequestError, match="regex"):
            chat(prompts[0], extra_body={"guided_regex": "("})
        form = {"type": "json_schema", "json_schema": {"name": "flag", "schema": {"type": "boolean"}}}
        assert json.loads(chat(prompts[0], response_format=form, temperature=1).message.content) in (True, False)
        vector = api.embeddings.create(model="tiny", input="Hi").data[0].embedding
        tiny.assert_equal(torch.tensor([vector]), model.embed(["Hi"]))
        until(lambda: not open_requests(url))
