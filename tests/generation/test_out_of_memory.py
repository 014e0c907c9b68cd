"""The pool on a card of limited memory, which is simulated on the CPU."""

import errno
import math

import pytest
import torch

import zoo
from tests.generation.test_scheduler import drain, submit
from tests.tiny import assert_equal, assert_nothing_held, random_ids
from zoo.cache.pool import CachedSequence, Pool, free_gpu_memory
from zoo.engine import limits, model_runner
from zoo.models.layers.state import declared_states

OPTIONS = {"max_tokens": 8, "ignore_eos": True}
OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory")


class Card:
    """Refuses a tensor of the pool that does not fit, and a step that finds too little left for its activations."""

    def __init__(self, pool, monkeypatch, free, activations=0, error=OUT_OF_MEMORY):
        self.tensors, self.refusals = [*pool.pages.tensors, *pool.states.tensors], 0
        self.size = self.used + free
        new_empty, run = torch.Tensor.new_empty, model_runner.ModelRunner.run

        def require(count):
            if self.used + count > self.size:
                self.refusals += 1
                raise error

        def allocate(tensor, *shape, **options):
            if any(tensor is held for held in self.tensors):
                require(math.prod(shape[0]) * tensor.itemsize)
            return new_empty(tensor, *shape, **options)

        monkeypatch.setattr(torch.Tensor, "new_empty", allocate)
        monkeypatch.setattr(model_runner.ModelRunner, "run", lambda *args: require(activations) or run(*args))

    @property
    def used(self):
        return sum(tensor.untyped_storage().nbytes() for tensor in self.tensors)


def grown(checkpoint, family="qwen3"):
    """A model whose pool has room for 320 tokens, the pool, and the bytes of its pages."""
    model = zoo.load(checkpoint(family), device="cpu")
    model(random_ids(1, 320), cache=model.new_cache())
    pool = model._driver.engine.pool
    return model, pool, pool.pages.size * pool.pages.row_bytes


@pytest.mark.parametrize(
    "error", [OUT_OF_MEMORY, RuntimeError("DefaultCPUAllocator: can't allocate memory"), OSError(errno.ENOMEM, "")]
)
def test_a_growth_that_fails_half_way_is_undone_and_loses_nothing(checkpoint, monkeypatch, error):
    (model, pool, size), ids = grown(checkpoint), random_ids(1, 41)
    model(ids[:, :40], cache=(cache := model.new_cache()))
    card = Card(pool, monkeypatch, 0.9 * size, error=error)
    with pytest.raises(zoo.CacheFullError, match="cpu is out of memory"):
        model(random_ids(1, 590), cache=model.new_cache())
    assert card.used == size
    assert_equal(model(ids[:, 40:], cache=cache).logits, model(ids).logits[:, 40:])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_requests_wait_when_the_pool_cannot_double_and_do_not_keep_trying(checkpoint, monkeypatch, family):
    (model, pool, size), prompts = grown(checkpoint, family), list(random_ids(8, 90))
    expected = zoo.load(checkpoint(family), device="cpu").generate_batch(prompts, **OPTIONS)
    card = Card(pool, monkeypatch, 0.9 * size, activations=0.2 * size)
    assert model.generate_batch(prompts, **OPTIONS) == expected
    assert 0 < card.refusals <= 4
    card.size = math.inf
    model.generate_batch(prompts, **OPTIONS)
    assert pool.pages.size >= 40  # Once there is memory, the pool grows again.
    assert_nothing_held(model)


def test_a_request_that_runs_alone_gets_a_smaller_growth(checkpoint, monkeypatch, text_model):
    model, pool, size = grown(checkpoint)
    Card(pool, monkeypatch, 0.9 * size, activations=0.5 * size)
    assert model.generate(random_ids(330), **OPTIONS) == text_model.generate(random_ids(330), **OPTIONS)


@pytest.mark.parametrize("chunk", [16, 1024])
@pytest.mark.parametrize("activations", [0, 0.5])
def test_a_prompt_too_long_for_the_card_fails_alone_and_leaves_room(checkpoint, monkeypatch, chunk, activations):
    monkeypatch.setattr(limits, "PREFILL_CHUNK", {"cpu": chunk})
    model, pool, size = grown(checkpoint)
    expected = model.generate([1, 2, 3], **OPTIONS)
    card = Card(pool, monkeypatch, 0.9 * size, activations * size)
    first, long, last = (submit(model, ids, **OPTIONS) for ids in ([1, 2, 3], [7] * 900, [1, 2, 3]))
    drain(model)
    assert isinstance(long.events[-1], (zoo.CacheFullError, torch.OutOfMemoryError))
    assert first.events[-1][1].reply == last.events[-1][1].reply == expected
    assert card.used <= size
    assert model.generate([1, 2, 3], **OPTIONS) == expected


def test_a_step_that_runs_out_of_memory_is_tried_again_smaller(text_model, monkeypatch):
    prompts, run = list(random_ids(6, 150)), model_runner.ModelRunner.run
    expected = text_model.generate_batch(prompts, **OPTIONS)
    text_model.clear_prefix_cache()

    def within_200_tokens(stepper, rows, fixed):
        if sum(len(row.ids) for row in rows) > 200:
            raise OUT_OF_MEMORY
        return run(stepper, rows, fixed)

    monkeypatch.setattr(model_runner.ModelRunner, "run", within_200_tokens)
    assert text_model.generate_batch(prompts, **OPTIONS) == expected


def test_on_a_mesh_no_rank_waits_alone(text_model, monkeypatch):
    pool = Pool(declared_states(text_model), torch.device("cpu"), torch.float32, None, lockstep=True)
    Card(pool, monkeypatch, 0)
    with pytest.raises(torch.OutOfMemoryError):
        pool.reserve(CachedSequence(), 1, can_wait=True)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_the_default_limit_follows_free_memory(checkpoint, monkeypatch, family):
    model, prompts = zoo.load(checkpoint(family), device="cpu"), list(random_ids(12, 90))
    expected, card = model.generate_batch(prompts, **OPTIONS), None
    pool = model._runtime._pool = Pool(
        declared_states(model),
        model.device,
        model.dtype,
        None,
        free_memory=lambda: card.size - card.used if card else 0,
    )
    card = Card(pool, monkeypatch, 250_000, activations=0.14 * 250_000)
    assert model.generate_batch(prompts, **OPTIONS) == expected
    assert card.used <= 0.85 * card.size
    with pytest.raises(zoo.CacheFullError, match="85% of the free memory of cpu; set cache_memory"):
        model.stream(random_ids(1000))
    card.size *= 5
    assert len(model.generate(random_ids(1000), **OPTIONS).tokens) == 8


@pytest.mark.parametrize(("cache_memory", "limit"), [(None, 8_500_000), ("9MB", 9_000_000)])
def test_a_model_on_a_gpu_asks_the_card_unless_it_is_given_a_limit(checkpoint, monkeypatch, cache_memory, limit):
    model, gpu, empty = zoo.load(checkpoint("qwen3"), cache_memory=cache_memory), torch.device("cuda:1"), torch.empty
    for name, answer in {"mem_get_info": (7e6, 8e10), "memory_reserved": 5e6, "memory_allocated": 2e6}.items():
        monkeypatch.setattr(torch.cuda, name, {gpu: answer}.get)
    monkeypatch.setattr(type(model.network), "device", gpu)
    monkeypatch.setattr(torch, "empty", lambda *shape, device, dtype: empty(*shape, dtype=dtype))
    assert free_gpu_memory(gpu) == 1e7
    pages = model._runtime.pool(model.network).pages
    assert pages.max_size == limit // pages.row_bytes
