import json
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import zoo
from tests.distributed.processes import torchrun
from tests.tiny import assert_equal, assert_same_gradients, conversation, gradients, picture, random_ids
from zoo.saving import checkpoint as saving

pytestmark = pytest.mark.slow


def trainable(folder, lora):
    torch.manual_seed(0)
    model = zoo.load(folder, device="cpu")
    if not lora:
        return model.requires_grad_()
    for name, own in model.add_lora(4, targets=["attention", "experts"], modules_to_save=["norm"]).named_parameters():
        if "lora_B" in name:
            own.data.normal_(std=0.1)
    return model


def loss_of(call, model, rank):
    talk = conversation("Look" + "!" * 7 * rank, *[picture(16, 16, rank)] * bool(model.config.vision))
    return call(**model.processor([talk], labels=True), balance_loss=bool(model.config.moe) and 1.0).loss


def trains_like_one_process(mesh, folder, wrapper, lora, target):
    model, alone = trainable(folder, lora), trainable(folder, lora)
    model.gradient_checkpointing_enable()
    if wrapper == "fsdp":
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float32))
    wrapped = model if wrapper == "fsdp" else DistributedDataParallel(model)
    optimizers = [torch.optim.SGD(own.parameters(), 0.02) for own in (model, alone)]
    for _ in range(2):  # DDP complains of a parameter with no gradient in the step after.
        model.zero_grad()
        loss_of(wrapped, model, dist.get_rank()).backward()
        actual = {name: own.grad for name, own in model.named_parameters() if own.requires_grad}
        actual = {name: own.full_tensor() if wrapper == "fsdp" else own for name, own in actual.items()}
        assert_same_gradients(actual, gradients(alone, sum(loss_of(alone, alone, rank) for rank in (0, 1)) / 2), 1e-4)
        for optimizer in optimizers:
            optimizer.step()
    with torch.no_grad():
        assert_equal(model.score("Hi", ["a", "bc"]), alone.score("Hi", ["a", "bc"]))
    if wrapper == "fsdp":
        for call in [
            lambda: model.generate("Hi"),
            model.add_lora,
            *[model.merge_adapter, model.disable_adapter] * lora,
        ]:
            with pytest.raises(zoo.InputError, match="FSDP2"):
                call()
        for name in ("save", "save_adapter")[: 1 + lora]:
            getattr(model, name)(target / name)
            assert_equal(zoo.load(target / name, device="cpu")(ids := random_ids(1, 6)).logits, alone(ids).logits)
        assert_equal(model(ids).logits, alone(ids).logits)


@pytest.mark.parametrize("wrapper", ["fsdp", "ddp"])
@pytest.mark.parametrize(
    ("family", "lora"), [("qwen3_vl", False), ("qwen3_moe", False), ("qwen3_5_moe", False), ("qwen3_5_moe", True)]
)
def test_two_processes_train_and_save_like_one(pair, checkpoint, tmp_path, wrapper, family, lora):
    pair.run(trains_like_one_process, checkpoint(family), wrapper, lora, tmp_path)


def trains_only_the_head(mesh, folder):
    model, alone = (zoo.load(folder, device="cpu") for _ in range(2))
    for own in (model, alone):
        own.network.lm_head.requires_grad_()
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    loss_of(model, model, 0).backward()
    loss_of(alone, alone, 0).backward()
    assert_equal(model.network.lm_head.weight.grad.full_tensor(), alone.network.lm_head.weight.grad)


def test_fsdp_finds_the_outputs_when_no_block_is_trained(pair, checkpoint):
    pair.run(trains_only_the_head, checkpoint("qwen3"))


def saves_at_once(mesh, folder, target):
    model = zoo.load(folder, device="cpu")
    with mock.patch.object(saving, "SHARD_BYTES", 20_000):
        for _ in range(5):
            dist.barrier()
            model.save(target)
            dist.barrier()
            assert_equal(zoo.load(target, device="cpu")(ids := random_ids(1, 3)).logits, model(ids).logits)


def test_processes_that_save_into_one_folder_take_turns(pair, checkpoint, tmp_path):
    pair.run(saves_at_once, checkpoint("qwen3"), tmp_path / "saved")


def test_the_example_learns_the_same_under_both_wrappers(checkpoint, tmp_path):
    talks = [conversation(f"Is it {'very ' * count}so?") for count in range(4)]
    (tmp_path / "talks.jsonl").write_text("".join(json.dumps(talk) + "\n" for talk in talks))
    losses = []
    for wrapper in ("fsdp", "ddp"):
        arguments = checkpoint("qwen3"), tmp_path / "talks.jsonl", tmp_path / wrapper, f"--wrapper={wrapper}"
        run = torchrun(2, "scripts/train_distributed.py", *arguments, "--epochs=6", "--learning-rate=0.003")
        printed, log = run.communicate(timeout=600)
        assert run.returncode == 0, log
        losses.append([float(loss) for loss in re.findall(r"loss (\S+)", printed)])
        model = zoo.load(tmp_path / wrapper, device="cpu")
        assert model(**model.processor(talks, labels=True)).loss < losses[-1][-1] < losses[-1][0] - 1
    assert losses[0] == pytest.approx(losses[1], abs=2e-3)
