"""Several adapters that peft wrote, served by name over one base."""

import openai
import pytest
import torch

import zoo
from tests import adapters, tiny
from tests.server.running import client, thread
from zoo.loading.named_adapters import add_named_adapters
from zoo.server.policy import Policy
from zoo.server.served import GenerationRequest, Served

pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore::UserWarning:peft")
PROMPT = tiny.random_ids(70).tolist()
TARGETS = {
    "attention": {"target_modules": ["q_proj", "v_proj"], "r": 2},
    "everything": {"target_modules": "all-linear", "use_rslora": True},
    "ends": {"target_modules": ["embed_tokens", "lm_head", "up_proj"]},
}


def write_adapters(base, folder):
    """Returns each model in peft, by its name."""
    peers = {"tiny": tiny.load_oracle(base)}
    for name, options in TARGETS.items():
        peers[name] = adapters.from_peft(base, folder / name, save_embedding_layers=False, **options)
    return peers


def logprobs_in(peer, tokens):
    ids = torch.tensor(PROMPT + tokens)
    with torch.no_grad():
        logits = peer(input_ids=ids[None]).logits[0, :-1, : tiny.TOKENS]
    return logits.log_softmax(1).gather(1, ids[1:, None])[:, 0].tolist()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_rows_of_one_batch_each_follow_their_own_adapter(checkpoint, tmp_path, family, monkeypatch):
    peers, model = write_adapters(checkpoint(family), tmp_path), zoo.load(checkpoint(family), device="cpu")
    served = Served(model, "tiny", Policy(), {}, add_named_adapters(model, {name: tmp_path / name for name in TARGETS}))
    runner, batches = model._driver.engine.runner, []
    run = runner.run
    monkeypatch.setattr(
        runner, "run", lambda rows, *rest: batches.append({x.adapter for x in rows}) or run(rows, *rest)
    )
    options = {"max_tokens": 12, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
    jobs = ((name, served.prepare(GenerationRequest(name, options, prompts=[PROMPT])).job(model)) for name in peers)
    replies = {name: pieces[-1][1].reply for name, pieces in model._driver.outcomes(jobs)}
    for name, reply in replies.items():
        expected = logprobs_in(peers[name], reply.tokens)
        assert reply.prompt_logprobs[1:] + reply.logprobs == pytest.approx(expected, abs=1e-3), name
    assert len({tuple(reply.logprobs) for reply in replies.values()}) == 4
    assert batches.count({0, 1, 2, 3}) >= 10


def test_names_choose_adapters_which_never_share_a_prefix(checkpoint, text_model, tmp_path):
    write_adapters(checkpoint("qwen3"), tmp_path)
    with thread(text_model, {name: tmp_path / name for name in TARGETS}) as url:
        api = client(url)
        assert [card.id for card in api.models.list()] == ["tiny", *TARGETS]
        for name in ("tiny", *TARGETS):
            alone = zoo.load(checkpoint("qwen3"), adapter=None if name == "tiny" else tmp_path / name, device="cpu")
            first, again = (api.completions.create(model=name, prompt=PROMPT) for _ in range(2))
            assert first.choices[0].text == again.choices[0].text == alone.generate(PROMPT, max_tokens=16).text
            assert (first.model, first.usage.prompt_tokens_details.cached_tokens) == (name, 0)
            assert again.usage.prompt_tokens_details.cached_tokens > 60
            vector = api.embeddings.create(model=name, input="Hi").data[0].embedding
            tiny.assert_equal(torch.tensor([vector]), alone.embed(["Hi"]))
        with pytest.raises(openai.NotFoundError, match="this server has tiny, attention"):
            api.completions.create(model="atention", prompt="Hi")


def test_an_adapter_that_replaces_a_whole_layer_is_refused_by_name(checkpoint, text_model, tmp_path):
    adapters.from_peft(checkpoint("qwen3"), tmp_path, target_modules=["q_proj"], modules_to_save=["lm_head"])
    with pytest.raises(zoo.InputError, match=r"the adapter mine replaces lm_head.*--adapter"):
        add_named_adapters(text_model, {"mine": tmp_path})
