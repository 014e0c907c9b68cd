"""transformers' own Trainer, with a zoo model."""

import functools
import sys

import numpy as np
import pytest
import torch
import transformers

import zoo
from tests import adapters, tiny
from tests.distributed.processes import torchrun

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:`gradient_checkpointing` is deprecated")
ROWS = [{"prompt": f"Say {'a' * count}", "completion": "b" * (1 + count)} for count in range(8)]


def trainer_of(model, folder, processor=None, trainer_options=None, **options):
    options = {"per_device_train_batch_size": 2, "max_steps": 4, "learning_rate": 1e-2, "save_steps": 2} | options
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, report_to=[], disable_tqdm=True, remove_unused_columns=False, **options
    )
    collate = functools.partial(processor or model.processor, labels=True)
    return transformers.Trainer(model, arguments, collate, ROWS, ROWS, **trainer_options or {})


def logits_of(model, inputs):
    with torch.no_grad():
        return model(**inputs).logits


def test_training_with_accumulation_and_checkpointing_gives_transformers_weights_and_losses(checkpoint, tmp_path):
    ours = zoo.load(checkpoint("qwen3"), device="cpu").requires_grad_()
    theirs = tiny.load_oracle(checkpoint("qwen3")).requires_grad_()
    options = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "optim": "sgd", "learning_rate": 0.5}
    losses = []
    for name, model in (("ours", ours), ("theirs", theirs)):
        trainer = trainer_of(model, tmp_path / name, ours.processor, **options)
        losses.append([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert ours.network.decoder.checkpointing
    inputs = ours.processor("Hi")
    saved = [tiny.load_oracle(tmp_path / name / "checkpoint-4") for name in ("ours", "theirs")]
    for model in (ours, zoo.load(tmp_path / "ours/checkpoint-4", device="cpu"), *saved):
        tiny.assert_equal(logits_of(model, inputs), logits_of(theirs, inputs), 1e-3)


def with_lora(folder, **options):
    torch.manual_seed(0)
    return zoo.load(folder, device="cpu").add_lora(**{"rank": 2, "dropout": 0.1} | options)


def test_a_checkpoint_of_a_lora_is_the_adapter_alone_which_zoo_and_peft_open(checkpoint, tmp_path):
    model = with_lora(checkpoint("qwen3_5"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("qwen3_5"))
    trainer = trainer_of(model, tmp_path, trainer_options={"processing_class": tokenizer}, max_steps=2)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    inputs = model.eval().processor("Hi")
    for folder in (tmp_path / "checkpoint-2", tmp_path / "final"):
        assert [path.name for path in folder.glob("*.safetensors")] == ["adapter_model.safetensors"]
        for opened in (zoo.load(folder, device="cpu"), adapters.in_peft(checkpoint("qwen3_5"), folder)):
            tiny.assert_equal(logits_of(opened, inputs), logits_of(model, inputs))
    with model.disable_adapter():
        assert not torch.allclose(logits_of(opened, inputs), logits_of(model, inputs), atol=1e-3)


@pytest.mark.parametrize("kind", ["adapter", "whole"])
def test_a_resumed_run_ends_where_an_unbroken_one_does(checkpoint, tmp_path, kind):
    def fresh():
        if kind == "adapter":
            return with_lora(checkpoint("qwen3_moe"), targets=["attention", "experts"], modules_to_save=["lm_head"])
        return zoo.load(checkpoint("qwen3_vl_moe"), device="cpu").requires_grad_()

    unbroken, resumed = fresh(), fresh()
    trainer_of(unbroken, tmp_path / "a").train()
    trainer_of(resumed, tmp_path / "b", save_steps=1, save_total_limit=1).train(str(tmp_path / "a/checkpoint-2"))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())
    assert [path.name for path in (tmp_path / "b").iterdir()] == ["checkpoint-4"]


def test_metrics_get_logits_and_the_best_checkpoint_is_loaded_at_the_end(checkpoint, tmp_path):
    def accuracy(result):
        labelled = result.label_ids[:, 1:] != -100
        return {"right": np.mean(result.predictions.argmax(2)[:, :-1][labelled] == result.label_ids[:, 1:][labelled])}

    model = with_lora(checkpoint("qwen3"))
    worst_first = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trainer_of(
        model, tmp_path, None, {"compute_metrics": accuracy}, eval_strategy="steps", eval_steps=2, **worst_first
    )
    trainer.train()
    first, second = (entry for entry in trainer.state.log_history if "eval_right" in entry)
    assert second["eval_loss"] < first["eval_loss"] == pytest.approx(trainer.evaluate()["eval_loss"])
    trainer.data_collator = model.processor
    assert trainer.predict(["Hi"]).predictions.shape == logits_of(model, model.processor("Hi")).shape


def test_mixed_precision_trains_fp32_weights_with_16_bit_activations(checkpoint, tmp_path):
    model, dtypes = zoo.load(checkpoint("qwen3"), device="cpu").requires_grad_(), set()
    model.layers[0].mlp.register_forward_hook(lambda module, args, out: dtypes.add(out.dtype))
    trainer = trainer_of(model, tmp_path, bf16=True, save_strategy="no")
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.5
    assert (dtypes, {weight.dtype for weight in model.parameters()}) == ({torch.bfloat16}, {torch.float32})


def test_a_loss_function_of_ones_own_gets_the_logits(checkpoint, tmp_path):
    def own_loss(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch

    losses = [
        trainer_of(with_lora(checkpoint("qwen3")), tmp_path, None, options, save_strategy="no").train().training_loss
        for options in ({}, {"compute_loss_func": own_loss})
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_classifier_trains_and_resumes(checkpoint, tmp_path, smoothing):
    def trained(folder, resume=None):
        torch.manual_seed(0)
        model = zoo.load(checkpoint("qwen3"), device="cpu", num_labels=2).add_lora(2)

        def collate(rows, labels):
            return model.processor([row["prompt"] for row in rows]) | {
                "labels": torch.tensor([len(row["prompt"]) % 2 for row in rows])
            }

        trainer_of(model, folder, collate, label_smoothing_factor=smoothing).train(resume)
        return model.classify(["Say a"])

    torch.testing.assert_close(trained(tmp_path / "a"), trained(tmp_path / "b", str(tmp_path / "a/checkpoint-2")))


def test_what_would_train_wrongly_or_be_lost_is_refused_before_any_step(checkpoint, text_model, tmp_path):
    with pytest.raises(zoo.InputError, match="every weight is frozen"):
        trainer_of(text_model, tmp_path).train()
    model = with_lora(checkpoint("qwen3"))
    with pytest.raises(zoo.InputError, match="label_smoothing_factor"):
        trainer_of(model, tmp_path, label_smoothing_factor=0.1).train()
    with pytest.raises(zoo.InputError, match="neftune_noise_alpha"):
        trainer_of(model, tmp_path, neftune_noise_alpha=5).train()
    with pytest.raises(zoo.CheckpointError, match="there is no folder"):
        trainer_of(model, tmp_path).train(str(tmp_path / "absent"))
    trainer_of(model, tmp_path, max_steps=2).train()
    for other in (
        with_lora(checkpoint("qwen3"), rank=3),
        with_lora(checkpoint("qwen3"), alpha=9),
        text_model.requires_grad_(),
    ):
        with pytest.raises(zoo.CheckpointError, match="checkpoint-2"):
            trainer_of(other, tmp_path).train(True)
    model.network.decoder.norm.requires_grad_()
    with pytest.raises(zoo.InputError, match=r"would lose network\.model\.norm\.weight"):
        trainer_of(model, tmp_path).train()


TWO_PROCESSES = """
import sys, warnings
from tests.training.test_trainer import trainer_of, with_lora

warnings.filterwarnings("error", ".*has changed")
options = {"per_device_train_batch_size": 1, "save_steps": 1, "optim": "sgd", "learning_rate": 0.5}
trainer_of(with_lora(sys.argv[1], dropout=0.0), sys.argv[2], ddp_backend="gloo", **options).train()
"""


@pytest.mark.slow
def test_two_processes_train_as_one_does_and_their_checkpoints_know_the_base(checkpoint, tmp_path):
    run = torchrun(2, "--no-python", sys.executable, "-c", TWO_PROCESSES, checkpoint("qwen3"), tmp_path / "two")
    _, log = run.communicate(timeout=600)
    assert run.returncode == 0, log
    model = with_lora(checkpoint("qwen3"), dropout=0.0)
    trainer_of(model, tmp_path / "one", optim="sgd", learning_rate=0.5).train()
    inputs = model.processor("Hi")
    saved = zoo.load(tmp_path / "two/checkpoint-4", device="cpu")
    tiny.assert_equal(logits_of(saved, inputs), logits_of(model, inputs), 1e-3)
