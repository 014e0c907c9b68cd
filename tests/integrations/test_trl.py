"""TRL's trainers take a patched model, and train it as they train the plain one."""

import huggingface_hub.constants
import pytest
import transformers

from tests.integrations.pairs import load, zoo_ops
from zoo.integrations.transformers import patch

pytestmark = pytest.mark.slow

FAMILY = "qwen3_5_moe_text"
TEXTS = ["One two three.", "Four.", "Five six seven eight nine.", "Ten eleven."]
SETTINGS = {
    "max_steps": 2, "learning_rate": 0.05, "optim": "sgd", "logging_steps": 1, "use_cpu": True, "bf16": False,
    "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "gradient_checkpointing": True,
}  # fmt: skip


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL reports each new trainer to the hub unless it is told not to."""
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(huggingface_hub.constants, name, True)


def train(trainer):
    """The loss and the gradient's norm at each step."""
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    assert len(steps) == SETTINGS["max_steps"]
    assert all(entry["grad_norm"] > 0 for entry in steps)
    return [entry[key] for entry in steps for key in ("loss", "grad_norm")]


def test_sft_on_packed_sequences_equals_the_plain_model_on_padded_ones(checkpoint, tmp_path):
    import datasets
    import trl

    def run(model, **options):
        arguments = trl.SFTConfig(str(tmp_path), per_device_train_batch_size=4, **SETTINGS, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(FAMILY))
        rows = datasets.Dataset.from_dict({"text": TEXTS})
        return train(trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer))

    expected = run(load(checkpoint(FAMILY)))
    for options in ({}, {"padding_free": True, "max_length": None}):
        model = patch(load(checkpoint(FAMILY)))
        assert run(model, **options) == pytest.approx(expected, rel=1e-4)
        assert "delta_rule" in zoo_ops(model.eval())


def test_grpo_with_a_lora_equals_the_plain_model(checkpoint, tmp_path):
    import datasets
    import peft
    import trl

    def reward(completion_ids, **others):
        return [sum(ids) / 100 for ids in completion_ids]

    def run(model):
        transformers.set_seed(0)
        arguments = trl.GRPOConfig(
            str(tmp_path), per_device_train_batch_size=4, num_generations=2, max_completion_length=5, beta=0.1,
            **SETTINGS,
        )  # fmt: skip
        lora = peft.LoraConfig(r=4, target_modules=["in_proj_qkv"], target_parameters=["experts.down_proj"])
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(FAMILY))
        rows = datasets.Dataset.from_dict({"prompt": TEXTS})
        return train(
            trl.GRPOTrainer(model, reward, arguments, train_dataset=rows, processing_class=tokenizer, peft_config=lora)
        )

    model = patch(load(checkpoint(FAMILY)))
    assert run(model) == pytest.approx(run(load(checkpoint(FAMILY))), rel=1e-3, abs=1e-6)
    assert "delta_rule" in zoo_ops(model.eval())
