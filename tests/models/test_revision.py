"""What it costs to notice that a network has changed. tests/generation has what follows from a change."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import zoo
from tests.adapters import shake
from tests.tiny import random_ids
from zoo.engine.model_runner import ModelRunner
from zoo.kernels.cpu.tape import Tape
from zoo.models.layers.feed_forward import MLP
from zoo.models.revision import Survey, Watcher

OPTIONS = {"ignore_eos": True, "logprobs": True}
PROMPT = random_ids(20).tolist()


def count_calls(monkeypatch, method):
    calls, original = [], getattr(Survey, method)
    monkeypatch.setattr(Survey, method, lambda *args, **options: calls.append(1) or original(*args, **options))
    return calls


@pytest.mark.parametrize(
    ("call", "method"), [("generate", "structure"), ("generate", "__init__"), ("stream", "__init__")]
)
def test_more_decode_steps_walk_no_more_and_without_a_reader_compare_no_more(text_model, monkeypatch, call, method):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # Other tests may have left threads.
    text_model.generate(PROMPT, max_tokens=1)
    calls, counts = count_calls(monkeypatch, method), []
    for tokens in (2, 20):
        calls.clear()
        result = getattr(text_model, call)(PROMPT, max_tokens=tokens, **OPTIONS)
        assert len(result.tokens if call == "generate" else list(result)) == tokens
        counts.append(len(calls))
    assert counts[0] == counts[1]


def test_sampling_the_weights_on_a_device_is_one_operation_for_each_dtype(checkpoint, monkeypatch):
    monkeypatch.setattr("zoo.models.revision._is_plain_memory", lambda tensor: False)

    class Work(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.extend([] if operation.is_view else [str(operation)])
            return operation(*args, **kwargs or {})

    operations, network = [], zoo.load(checkpoint("qwen3_5_moe"), device="cpu", quantize="int4").network
    with Work():
        Watcher(network, None).look_closely()
    assert operations == ["aten.cat.default"] * 3  # fp32 weights, codes, and fp16 scales


def test_an_edit_of_values_keeps_recordings_and_clearing_the_cache_does_not(text_model):
    def revision():
        text_model.generate(PROMPT, max_tokens=2)
        return text_model._driver.engine.watcher.revision

    first = revision()
    assert revision() is first
    text_model.layers[0].mlp.up_proj.weight.neg_()
    edited = revision()
    assert (edited.number > first.number, edited.structure) == (True, first.structure)
    text_model.clear_prefix_cache()
    assert revision().structure > edited.structure


@pytest.mark.parametrize("change", ["a hook", "an adapter", "a disabled adapter", "new memory"])
def test_another_threads_edit_acts_within_a_running_call(checkpoint, monkeypatch, change):
    def logprobs(run_call):
        model, replays, replay = zoo.load(checkpoint("qwen3"), device="cpu"), [], Tape.replay
        scope = shake(model.add_lora()).disable_adapter() if change == "a disabled adapter" else None
        weight = model.layers[0].mlp.up_proj.weight
        edit = {
            "a hook": lambda: model.layers[0].register_forward_hook(lambda block, args, hidden: -hidden),
            "an adapter": lambda: shake(model.add_lora()),
            "a disabled adapter": lambda: scope.__enter__(),
            "new memory": lambda: setattr(weight, "data", -weight.data),
        }[change]

        def replay_and_edit(tape):
            replays.append(replay(tape))
            if len(replays) == 1:
                other.submit(edit).result()

        with monkeypatch.context() as patch, ThreadPoolExecutor(1) as other:
            patch.setattr(Tape, "replay", replay_and_edit)
            if change == "new memory":  # Nothing reports this one, so it is seen only between bursts.
                patch.setattr(ModelRunner, "can_burst", lambda *args: False)
            torch.manual_seed(0)
            return run_call(model).logprobs

    whole = logprobs(lambda model: model.generate(PROMPT, max_tokens=6, **OPTIONS))
    assert whole == logprobs(lambda model: list(model.stream(PROMPT, max_tokens=6, **OPTIONS))[-1].reply)


@pytest.mark.parametrize("patched", ["a class of the same name", "compute"])
def test_a_patch_is_not_taken_for_the_familys_own_code(checkpoint, monkeypatch, patched):
    factor, norm, compute = [1.0], zoo.models.RMSNorm.forward, MLP.compute

    class Patch:
        def forward(self, x):
            return norm(self, x) * factor[0]

    Patch.forward.__code__ = Patch.forward.__code__.replace(co_qualname="RMSNorm.forward")
    if patched == "compute":
        monkeypatch.setattr(MLP, "compute", lambda *args, **options: compute(*args, **options) * factor[0])
    else:
        monkeypatch.setattr(zoo.models.RMSNorm, "forward", Patch.forward)
    used, fresh = (zoo.load(checkpoint("qwen3"), device="cpu") for _ in range(2))
    used.generate(PROMPT, max_tokens=4, **OPTIONS)
    factor[0] = -1.0
    assert used.generate(PROMPT, max_tokens=4, **OPTIONS) == fresh.generate(PROMPT, max_tokens=4, **OPTIONS)


def test_checkpointing_notices_a_hook_that_has_moved(text_model):
    def double(layer, args, out):
        return 2 * out

    ids, mlp = random_ids(1, 9), text_model.layers[0].mlp
    text_model.requires_grad_().gradient_checkpointing_enable()
    with mlp.gate_proj.register_forward_hook(double):
        loss = text_model(ids, labels=ids).loss
    with mlp.up_proj.register_forward_hook(double), pytest.raises(zoo.InputError, match="hooks"):
        loss.backward()


def test_a_network_that_is_none_is_named(text_model):
    text_model.network = torch.nn.Sequential(text_model.network)
    with pytest.raises(zoo.InputError, match="a Sequential is none"):
        text_model.generate(PROMPT, max_tokens=1)
