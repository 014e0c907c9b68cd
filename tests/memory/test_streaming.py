import copy
import pickle
import random
import threading

import pytest
import torch

import zoo
from tests import tiny
from tests.tiny import assert_equal, picture, random_ids
from zoo.memory import residency, streaming
from zoo.memory.mapped import MappedFiles
from zoo.memory.meters import ProcessMeter

IDS = random_ids(2, 21)
ROOMY = "1TB"


@pytest.fixture
def tight(monkeypatch):
    """Every matrix is sliced, experts go one at a time, and no weight is kept."""
    monkeypatch.setattr(streaming, "WINDOW", 1000)
    monkeypatch.setattr(residency.Residency, "settle", lambda self, units: [*iter(self.evict, False)])


@pytest.fixture
def still(monkeypatch):
    """A process that takes no memory of its own, so that a budget is all for the job."""
    monkeypatch.setattr(ProcessMeter, "_read", lambda self: (0, 0))


@pytest.fixture
def streamed(checkpoint):
    return zoo.load(checkpoint("qwen3_vl"), device="cpu", max_memory=ROOMY)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("form", ["single", "sharded", "read-only"])
def test_streamed_logits_equal_resident_ones(copy_of, checkpoint, tight, family, form):
    source = copy_of(family)
    if form == "sharded":
        source.shard(lambda name: len(name) % 3)
    for path in [*source.folder.iterdir(), source.folder] if form == "read-only" else ():
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in source.folder.iterdir()}
    model, plain = zoo.load(source, device="cpu", max_memory=ROOMY), zoo.load(checkpoint(family), device="cpu")
    prompt = [tiny.turn(picture(24, 16), "Hi") if plain.config.vision else tiny.turn("Hi")]
    inputs = plain.processor([prompt, "Another"])
    assert_equal(model(**inputs).logits[0], plain(**inputs).logits[0], 1e-5)
    assert model.generate_batch([prompt, "a"], max_tokens=4) == plain.generate_batch([prompt, "a"], max_tokens=4)
    assert_equal(model.features([prompt, "a"])["final"], plain.features([prompt, "a"])["final"], 1e-5)
    assert {path: path.stat().st_mtime_ns for path in source.folder.iterdir()} == before


@pytest.mark.parametrize("layout", ["separate", "fused", "transposed"])
@pytest.mark.parametrize("window", [1000, 7 << 20, 64 << 20])
@pytest.mark.slow_interpreted
def test_every_backend_streams_every_layout_of_experts(copy_of, oracle, monkeypatch, backend, device, layout, window):
    monkeypatch.setattr(streaming, "WINDOW", window * 2)
    source = copy_of("qwen3_moe")
    source.store(tiny.experts_as(source.tensors(), layout, 48))
    model = zoo.load(source, kernels=backend, device=device, dtype="fp32", max_memory=ROOMY)
    assert_equal(model(IDS[:1, :4]).logits, oracle("qwen3_moe")(IDS[:1, :4]).logits)


@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.bfloat16, "fp32"), (torch.float32, "bf16"), (torch.bfloat16, "bf16")]
)
def test_a_dtype_acts_as_it_does_on_a_resident_model(copy_of, tight, stored, dtype):
    source = copy_of("llama")
    source.store({name: tensor.to(stored) for name, tensor in source.tensors().items()})
    model, plain = (zoo.load(source, device="cpu", dtype=dtype, max_memory=limit) for limit in (ROOMY, None))
    assert torch.equal(model(IDS).logits, plain(IDS).logits)
    assert model.network.decoder.embed_tokens.weight.dtype == stored


def test_only_routed_experts_are_read(checkpoint, monkeypatch):
    model, brought = zoo.load(checkpoint("qwen3_moe"), device="cpu", max_memory=ROOMY), []
    monkeypatch.setattr(residency.Residency, "_load", lambda self, matrix: brought.append(matrix.shape) or matrix)
    model(IDS[:1, :1], logits=False)
    assert brought.count((48, 20)) == 2 * 2  # Two blocks with experts, and two for the token.
    assert (tiny.VOCABULARY, 48) not in brought


def test_what_fits_stays_and_hot_units_displace_cold_ones():
    store, rng = residency.Residency(MappedFiles(), torch.device("cpu"), None), random.Random(0)
    units = [store.unit(torch.ones(1, 1)) for _ in range(30)]

    def misses(order):
        count = 0
        for unit in order:
            count += unit.ready is None
            with store.using([unit]):
                pass
            while sum(own.ready is not None for own in units) > 6:
                store.evict()
            store.settle([unit])
        return count

    assert [misses(units[:10]) for _ in range(5)] == [10, 4, 4, 4, 4]
    for hot in (units[10:14], units[20:24]):
        misses(rng.choice(hot if rng.random() < 0.8 else units) for _ in range(4000))
        assert misses(hot) == 0


def test_the_next_block_is_read_ahead(streamed, monkeypatch):
    asked = []
    monkeypatch.setattr(residency.Residency, "read_ahead", lambda self, matrices: asked.extend(matrices))
    streamed(IDS, capture=0, logits=False, hidden=False)
    assert {id(matrix) for matrix in asked} == {id(own) for own in streamed.layers[1].parameters() if own.dim() == 2}


def least_for(job, source):
    """Follows the refusals upwards, and returns each with the model that did the job."""
    limit, refusals = 1, []
    while True:
        try:
            model = zoo.load(source, device="cpu", max_memory=limit)
            return refusals, model, job(model)
        except zoo.MemoryBudgetError as error:
            assert error.least > limit
            assert f'max_memory="{error.least // 10**6}MB"' in str(error)
            limit = error.least
            refusals.append(str(error))


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda model: model.generate("Hi", max_tokens=3), None),
        (lambda model: model.stream("Hi", max_tokens=10**6), "a prompt of 21 tokens and a reply of 1,000,000"),
        (lambda model: model(random_ids(900, 100), logits=False, hidden=False), "a pass over 90,000 tokens"),
    ],
)
def test_a_job_is_refused_once_with_a_budget_that_holds_it(copy_of, still, job, message):
    refusals, _, _ = least_for(job, copy_of("qwen3").edit(max_position_embeddings=1 << 21))
    assert [text.partition(" needs")[0] for text in refusals] == ["this model", *filter(None, [message])]


def test_a_picture_is_refused_before_it_is_decoded(checkpoint, still, tmp_path):
    picture(8, 8).resize((6000, 6000)).save(tmp_path / "huge.png")
    part = {"type": "image", "image": tmp_path / "huge.png", "max_pixels": 256}
    refusals, _, _ = least_for(lambda model: model.generate([tiny.turn(part)], max_tokens=1), checkpoint("qwen3_vl"))
    assert refusals[1].startswith(f"decoding {tmp_path / 'huge.png'} needs")


def test_with_no_max_tokens_a_reply_ends_where_memory_does(still, tmp_path):
    source = tiny.write(
        "qwen3", tmp_path, num_attention_heads=64, num_key_value_heads=64, head_dim=128, num_hidden_layers=2
    )
    _, model, reply = least_for(lambda model: model.generate("Hi", ignore_eos=True), source)
    assert reply.finish_reason == "length"
    assert 64 <= len(reply.tokens) < 1000
    assert len(model.generate_batch(["a", "b"], max_tokens=3, ignore_eos=True)) == 2


def test_threads_share_a_streamed_model(streamed, tight):
    expected, replies = streamed.generate("Hi", max_tokens=4), []

    def work():
        replies.append(streamed.generate("Hi", max_tokens=4))
        streamed(IDS)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert replies == [expected] * 3


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model: model.to(torch.bfloat16), "cannot be moved or cast"),
        (copy.deepcopy, "cannot be copied or pickled"),
        (lambda model: model(inputs_embeds=torch.ones(1, 2, 48, requires_grad=True)), "gradients"),
        (lambda model: model.requires_grad_()(IDS), "gradients"),
        (lambda model: (model.layers[0].mlp.up_proj.weight.zero_(), model(IDS)), "edited in place"),
        (lambda model: (model.get_input_embeddings().weight.zero_(), model(IDS)), "edited in place"),
    ],
)
def test_what_cannot_work_under_max_memory_is_refused_by_name(streamed, action, message):
    with pytest.raises(zoo.ZooError, match=message):
        action(streamed)


def test_a_replaced_weight_is_used_and_the_processor_still_travels(streamed, vision_model, tight):
    for model in (streamed.to("cpu"), vision_model):
        model.layers[0].mlp.up_proj.weight = torch.nn.Parameter(torch.full((72, 48), 0.1), requires_grad=False)
    inputs = pickle.loads(pickle.dumps(streamed.processor))("Hi", images=[picture(8, 8)])
    assert torch.equal(streamed(**inputs).logits, vision_model(**inputs).logits)
