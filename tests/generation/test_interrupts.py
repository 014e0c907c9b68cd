import threading
from functools import partial

import pytest
import torch

import zoo
from tests import drafting
from tests.generation.test_scheduler import drain, submit
from tests.generation.test_speculation import wordy
from tests.interrupts import in_time, interrupted, places
from zoo.engine import model_runner
from zoo.engine.step_lock import StepLock

STEM = [1, 2, 3, 4, 5, 6, 7] * 3
SHARED = [
    "engine/driver",
    "engine/scheduler",
    "engine/engine",
    "engine/job",
    "engine/prefix_cache",
    "engine/mtp",
    "cache/pool",
    "cache/store",
    "models/revision",
]


def test_wherever_an_interrupt_comes_the_turn_ends_and_those_who_wait_go_on():
    turns, waiters = StepLock(), []

    def work():
        waiters.append(waiter := threading.Thread(target=turns.wait, daemon=True))
        waiter.start()
        assert turns.is_mine
        assert not turns.attempt(pytest.fail)

    attempt = partial(turns.attempt, work)
    for place in places(attempt, "engine/step_lock"):
        assert interrupted(attempt, place)
        assert in_time(partial(turns.attempt, list))
    for waiter in waiters:
        in_time(waiter.join)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in generators that are being dropped
@pytest.mark.parametrize(
    ("family", "speculate", "files"),
    [
        (
            "qwen3",
            None,
            [
                "engine/driver",
                "engine/scheduler",
                "engine/engine",
                "engine/job",
                "engine/step_lock",
                "engine/prefix_cache",
                "sampling/sampler",
            ],
        ),
        pytest.param("qwen3_5", "mtp", SHARED, marks=pytest.mark.slow),
        pytest.param("qwen3_5", None, ["engine/run_ahead", "engine/step", "cache/pool"], marks=pytest.mark.slow),
    ],
)
def test_wherever_an_interrupt_comes_later_replies_are_right_and_another_threads_call_ends(
    copy_of, monkeypatch, family, speculate, files
):
    if "engine/run_ahead" in files:
        monkeypatch.setattr(model_runner, "RUNS_AHEAD", {"cpu"})
    checkpoint = copy_of(family)
    options = {"max_tokens": 5, "ignore_eos": True, "speculate": speculate, "temperature": 1, "seed": 3}
    if speculate:
        drafting.add_head(wordy(checkpoint))
    plain = zoo.load(checkpoint.folder, prefix_memory=0)
    others_reply, reply = (plain.generate([*STEM, last], **options).tokens for last in (8, 9))
    follow_up = [*STEM, 9, *reply, 3]
    expected = plain.generate(follow_up, **options)

    def busy_model():
        model = zoo.load(checkpoint.folder)
        model.generate(STEM, **options)
        other = submit(model, [*STEM, 8], **options)
        other.thread = 0
        return model, other, partial(model.generate, [*STEM, 9], **options)

    everywhere, reached = places(busy_model()[2], *files), 0
    for place in everywhere:
        model, other, call = busy_model()
        reached += in_time(partial(interrupted, call, place))  # PyTorch's modes may stay changed on that thread.
        assert in_time(partial(model.generate, follow_up, **options)) == expected, place
        drain(model)
        if not isinstance(other.events[-1], KeyboardInterrupt):
            assert other.events[-1][1].reply.tokens == others_reply, place
        for store in (model._driver.engine.pool.pages, model._driver.engine.pool.states):
            assert min(store._users, default=0) >= 0, place
            assert not any(store._users[row] for row in store._free), place
    assert reached > 0.9 * len(everywhere) > 50


def test_an_interrupt_inside_no_grad_leaves_gradients_on(text_model):
    def gradients_after(place):
        return interrupted(call, place) and torch.is_grad_enabled()

    call = partial(text_model.generate, STEM, max_tokens=1)
    call()
    entering_or_leaving = [own for own in places(call, "grad_mode") if own[2].co_name == "_step"]
    assert len(entering_or_leaving) > 3
    assert all(in_time(partial(gradients_after, place)) for place in entering_or_leaving)


def test_an_interrupt_while_a_job_is_told_of_its_failure_does_not_strand_it(text_model):
    def interrupt(_):
        del job.tell
        raise KeyboardInterrupt

    text_model.layers[0].register_forward_hook(lambda *_: 1 / 0)
    job = submit(text_model, STEM)
    job.tell = interrupt
    with pytest.raises(KeyboardInterrupt):
        text_model._driver.step()
    drain(text_model)
    assert [type(event) for event in job.events] == [ZeroDivisionError]
