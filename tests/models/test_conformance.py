"""What every family must do. It runs for each registered `model_type`, and for two families from outside the tree.

ZOO_FAMILY may name the file of another. docs/adding-a-model.md says how to use that.
"""

import functools
import os
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

import zoo
from tests import tiny
from tests.adapters import shake
from tests.outside import streams
from tests.tiny import assert_equal, assert_same_gradients, dequantised, gradients, random_ids
from zoo.engine.ngram import NgramDrafter
from zoo.kernels.compare import relative_error
from zoo.kernels.cpu.tape import Tape
from zoo.memory import streaming
from zoo.models.config.family import FAMILIES

MANUAL = Path(__file__).parents[2] / "docs/adding-a-model.md"
QWEN2 = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
MANUALS = "the manual's"
IDS = random_ids(1, 37)
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": True}
TWO_KEY_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}  # So that two ranks can share them.


def register_outsiders(model_type=None):
    """Returns the sizes that the user's family asks for. The manual's Qwen2 takes the place of zoo's own."""
    if model_type == MANUALS:
        exec(QWEN2, {"__name__": "example"})
    zoo.models.register(streams.FAMILY)
    path = os.environ.get("ZOO_FAMILY")
    return runpy.run_path(path).get("TINY_CONFIG", {}) if path else {}


with mock.patch.dict(FAMILIES):
    USERS_SIZES = register_outsiders()
    pytestmark = pytest.mark.parametrize("model_type", [*sorted(FAMILIES), MANUALS])


@pytest.fixture(autouse=True)
def outsiders(model_type):
    with mock.patch.dict(FAMILIES):
        register_outsiders(model_type)
        yield


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        if model_type == "streams":
            streams.write(folder, tiny.TEXT)
            return tiny.write_input_files(folder)
        configs = {model_type: {"model_type": model_type, **tiny.TEXT, **USERS_SIZES}} | tiny.CONFIGS
        config = configs[model_type]
        text = config.get("text_config", config)
        text = text | (TWO_KEY_HEADS if text.get("linear_num_key_heads") == 1 else {})
        with mock.patch.dict(tiny.CONFIGS, configs):
            return tiny.write(model_type, folder, **{"text_config": text} if "text_config" in config else text)

    return write


@pytest.fixture
def folder(written, model_type):
    return written("qwen2" if model_type == MANUALS else model_type)


@pytest.fixture
def model(folder):
    return zoo.load(folder, device="cpu")


@pytest.fixture
def load_oracle(model_type):
    return streams.Oracle if model_type == "streams" else tiny.load_oracle


@pytest.fixture
def oracle(load_oracle, folder):
    return load_oracle(folder)


def logprobs_of(oracle, ids):
    """Of each token after those before it."""
    return oracle(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]


def test_parity(model, oracle):
    rows, mask = torch.cat([IDS, IDS.flip(1)]), torch.ones(2, 37)
    mask[1, :9] = 0
    logits = model(rows, attention_mask=mask).logits
    assert_equal(logits[0], oracle(IDS).logits[0])
    assert_equal(logits[1, 9:], oracle(rows[1:, 9:]).logits[0])


def test_cache(model, oracle):
    cache, ending = model.new_cache(), random_ids(1, 3, seed=1)
    first = [model(chunk, cache=cache).logits for chunk in IDS[:, :21].split([19, 1, 1], dim=1)]
    fork = cache.fork()
    assert_equal(torch.cat([*first, model(IDS[:, 21:], cache=cache).logits], 1), oracle(IDS).logits)
    assert_equal(model(ending, cache=fork).logits, oracle(torch.cat([IDS[:, :21], ending], 1)).logits[:, 21:])


def test_generation(model, folder, monkeypatch):
    replays, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda tape: replays.append(replay(tape)))
    reply = model.generate(IDS[0], **GREEDY)
    assert replays, "decode steps are not recorded"
    ids = torch.cat([IDS, torch.tensor([reply.tokens])], 1)
    # An image token in a reply is text, as it is to a model without a tower.
    whole = zoo.load(folder, device="cpu", vision=False)(ids)
    logprobs, tokens = whole.logits[0, 36:-1, : tiny.TOKENS].log_softmax(1).max(1)
    assert (reply.tokens, reply.logprobs) == (tokens.tolist(), pytest.approx(logprobs.tolist(), abs=1e-4))

    again, other = model.generate_batch([IDS[0], IDS[0, 5:]], **GREEDY)
    assert (again, again.cached_tokens) == (reply, 36)
    assert other == zoo.load(folder, device="cpu").generate(IDS[0, 5:], **GREEDY)

    # One right draft and two wrong ones in every step, so that each kind of state is rolled back.
    monkeypatch.setattr(NgramDrafter, "draft", lambda _, tokens: [reply.tokens[len(tokens) - 37], 1, 2])
    drafted = model.generate(IDS[0], speculate="ngram", **GREEDY)
    assert (drafted, drafted.logprobs) == (reply, pytest.approx(reply.logprobs, abs=1e-4))
    assert 0 < drafted.accepted_tokens < drafted.drafted_tokens
    tiny.assert_nothing_held(model)


def test_features(model, oracle):
    features = model.features([IDS[0], IDS[0, :30]], layers=[0, "final"], share_prefix=True)
    assert_equal(model.network.logits(features["final"]), oracle(IDS).logits[0, [36, 29]])
    assert features[0].shape == (2, *model.network.embedding_shape)
    assert_equal(features[0], model(IDS, capture=0).captured[0][0, [36, 29]])
    every_token, mean = (model.features([IDS[0]], layers=0, pool=pool)[0][0] for pool in (None, "mean"))
    assert_equal(every_token.mean(0), mean)


def test_score(model, oracle):
    scores = model.score(IDS[0, :30], [IDS[0, 30:], IDS[0, 30:31]])
    expected = logprobs_of(oracle, IDS)[29:]
    torch.testing.assert_close(scores, torch.stack([expected.sum(), expected[0]]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("recompute", [False, True])
def test_gradients(model, oracle, recompute):
    if recompute:
        model.gradient_checkpointing_enable()
    actual = gradients(model.network, model.requires_grad_()(IDS, labels=IDS).loss)
    # transformers may hold experts in another layout. Their gradients show in those of the layers before them.
    # A table of n-grams is not trained.
    theirs = {
        name: x.requires_grad_()
        for name, x in oracle.named_parameters()
        if not re.search(r"\.(experts|ngram_embedding)\.", name)
    }
    expected = torch.autograd.grad(-logprobs_of(oracle, IDS).mean(), [*theirs.values()], materialize_grads=True)
    assert_same_gradients({name: actual[name] for name in theirs}, dict(zip(theirs, expected, strict=True)))


def test_lora(model, folder, tmp_path):
    plain = model(IDS).logits
    adapted = shake(model.add_lora(rank=2))(IDS).logits
    assert all(any(x.requires_grad for x in block.parameters()) for block in model.layers)
    assert not torch.allclose(adapted, plain, atol=1e-2)
    model.save_adapter(tmp_path)
    assert_equal(zoo.load(folder, adapter=tmp_path, device="cpu")(IDS).logits, adapted)
    with model.disable_adapter():
        assert_equal(model(IDS).logits, plain)
    assert_equal(model.merge_adapter()(IDS).logits, adapted)


def test_quantize(folder):
    model = zoo.load(folder, device="cpu", quantize="int4", quantize_activations=False)
    assert all(any(x.dtype == torch.uint8 for x in block.buffers()) for block in model.layers)
    assert_equal(model(IDS).logits, dequantised(folder, "int4")(IDS).logits)
    rounded = zoo.load(folder, device="cpu", quantize="int4")
    # Past an indexer's budget, the least change can make it choose other keys.
    ids = IDS[:, : getattr(model.config.settings, "indexer_budget", None)]
    assert 0 < relative_error(rounded(ids).logits, model(ids).logits) < 0.1


def test_max_memory(model, folder, monkeypatch):
    monkeypatch.setattr(streaming, "WINDOW", 1000)
    streamed = zoo.load(folder, device="cpu", max_memory="1TB")
    assert_equal(streamed(IDS).logits, model(IDS).logits)
    assert streamed.generate(IDS[0], **GREEDY) == model.generate(IDS[0], **GREEDY)


def on_a_mesh(mesh, model_type, folder, target):
    register_outsiders(model_type)
    divided, whole = zoo.load(folder, mesh=mesh), zoo.load(folder, device="cpu")
    assert_equal(divided(IDS).logits, whole(IDS).logits)
    assert divided.generate(IDS[0], **GREEDY) == whole.generate(IDS[0], **GREEDY)
    assert divided._driver.engine.pool.pages.row_bytes < whole._driver.engine.pool.pages.row_bytes
    divided.save(target)
    assert_equal(zoo.load(target, device="cpu")(IDS).logits, whole(IDS).logits)
    actual, expected = (gradients(side, side.requires_grad_()(IDS, labels=IDS).loss) for side in (divided, whole))
    undivided = [name for name in expected if actual[name].shape == expected[name].shape]
    assert_same_gradients(*({name: side[name] for name in undivided} for side in (actual, expected)))
    assert len(undivided) < len(expected)


@pytest.mark.slow
def test_mesh(pair, model_type, folder, tmp_path):
    pair.run(on_a_mesh, model_type, folder, tmp_path / "saved")


def test_save(model, load_oracle, tmp_path):
    shake(model.requires_grad_()).requires_grad_(False).save(tmp_path)
    assert_equal(model(IDS).logits, load_oracle(tmp_path)(IDS).logits)
    assert_equal(zoo.load(tmp_path, device="cpu")(IDS).logits, model(IDS).logits)
