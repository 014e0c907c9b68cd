"""The routes that generate nothing: embeddings, reranking, tokens and metrics."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import zoo
from tests import tiny
from tests.retrieval.folders import TEXTS, edit_tokenizer
from tests.server.running import asking, client, data_url, root_of, thread
from tests.server.weather import TOOLS


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return edit_tokenizer(tiny.Copy(checkpoint("qwen3_vl"), tmp_path_factory.mktemp("queries") / "model")).folder


@pytest.fixture(scope="module")
def model(folder):
    return zoo.load(folder, device="cpu")


@pytest.fixture(scope="module")
def url(folder):
    with thread(zoo.load(folder, device="cpu")) as url:
        yield url


def vectors(answer):
    return torch.tensor([item.embedding for item in answer.data])


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_embeddings_equal_the_library(url, model, encoding):
    create, picture = client(url).embeddings.create, tiny.picture(16, 24)
    tiny.assert_equal(vectors(create(model="tiny", input=TEXTS, **encoding)), model.embed(TEXTS))
    one = create(model="tiny", input="Hi", dimensions=8, extra_body={"instruction": "Find it"}, **encoding)
    tiny.assert_equal(vectors(one), model.embed(["Hi"], instruction="Find it", dimensions=8))
    seen = create(model="tiny", input=[{"text": "Hi", "image": data_url(picture)}], **encoding)
    tiny.assert_equal(vectors(seen), model.embed([{"text": "Hi", "image": picture}]))


def test_token_ids_are_embedded_as_they_are(url, model):
    answer = client(url).embeddings.create(model="tiny", input=[[1, 2, 3], [4]])
    expected = [model.features([ids], pool="last")["final"][0] for ids in ([1, 2, 3], [4])]
    tiny.assert_equal(vectors(answer), torch.nn.functional.normalize(torch.stack(expected), dim=1))
    assert answer.usage.prompt_tokens == 4


def test_reranking_sorts_the_librarys_scores(url, model):
    documents = [f"Document {index}" for index in range(20)]
    scores = model.rerank("Which?", documents)
    results = httpx.post(f"{url}/rerank", json={"query": "Which?", "documents": documents, "top_n": 18}).json()[
        "results"
    ]
    assert [result["index"] for result in results] == scores.argsort(descending=True)[:18].tolist()
    for result in results:
        assert result["relevance_score"] == pytest.approx(scores[result["index"]].item(), abs=1e-4)
        assert result["document"] == {"text": documents[result["index"]]}


def test_embedding_beside_generation_disturbs_neither(url, model):
    api, expected = client(url), model.generate("Hi", max_tokens=300, ignore_eos=True).text
    with ThreadPoolExecutor() as clients:
        long = {"max_tokens": 300, "extra_body": {"ignore_eos": True}}
        chat = clients.submit(api.chat.completions.create, model="tiny", messages=asking("Hi"), **long)
        for answer in clients.map(lambda _: api.embeddings.create(model="tiny", input=TEXTS), range(6)):
            tiny.assert_equal(vectors(answer), model.embed(TEXTS))
    assert chat.result().choices[0].message.content == expected


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("v1/embeddings", {"input": []}, "from 1 to"), ("v1/embeddings", {"input": [[9999]]}, "input 0"),
        ("v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("v1/embeddings", {"input": ["a", {"image": "/a.png"}]}, "send a data URL"),
        ("v1/embeddings", {"input": ["a", {"colour": "red"}]}, "input 1"),
        ("v1/rerank", {"query": {"image": "/a.png"}, "documents": ["a"]}, "send a data URL"),
        ("v1/rerank", {"query": "a", "documents": [{"video": "/a.mp4"}]}, "send a data URL"),
        ("v1/rerank", {"query": "a", "documents": ["a"], "rank_fields": ["b"]}, "rank_fields"),
        ("tokenize", {}, "either prompt or messages"), ("detokenize", {"tokens": [-1]}, "token"),
    ],
)  # fmt: skip
def test_a_bad_query_is_refused_with_its_cause(url, route, body, message):
    response = httpx.post(f"{root_of(url)}/{route}", json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_tokenize_gives_the_ids_that_generation_reads(url, model):
    def post(route, **body):
        return httpx.post(f"{root_of(url)}/{route}", json=body).json()

    ids = post("tokenize", prompt="Hé")["tokens"]
    assert (ids, post("detokenize", tokens=ids)["prompt"]) == (model.processor.encode("Hé"), "Hé")
    expected = model.generate("Hi", tools=TOOLS, max_tokens=1).prompt_token_ids
    assert post("tokenize", messages=asking("Hi"), tools=TOOLS)["tokens"] == expected
    assert post("tokenize", messages=asking("x" * 5000))["count"] > 5000


def test_metrics_count_requests_and_tokens(text_model):
    with thread(text_model) as url:
        usage = client(url).chat.completions.create(model="tiny", messages=asking("Hi"), max_tokens=5).usage
        httpx.post(f"{url}/chat/completions", json={})
        text = httpx.get(f"{root_of(url)}/metrics").text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name, sample.labels.get("status")): sample.value for sample in samples}
    assert (values["zoo_requests_total", "200"], values["zoo_requests_total", "400"]) == (1, 1)
    assert values["zoo_generation_tokens_total", None] == usage.completion_tokens
    assert values["zoo_prompt_tokens_total", None] == usage.prompt_tokens
    assert (values["zoo_time_to_first_token_seconds_count", None], values["zoo_num_requests_running", None]) == (1, 0)
