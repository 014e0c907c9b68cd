import copy
import subprocess
import sys

import pytest
import torch

import zoo
from tests.tiny import CONFIGS, assert_equal, picture, random_ids
from zoo.sizes import parse_size


def test_a_loaded_model_is_frozen_and_in_eval_mode(vision_model):
    assert not any(module.training for module in vision_model.modules())
    assert not any(parameter.requires_grad for parameter in vision_model.parameters())
    assert (vision_model.device, vision_model.dtype) == (torch.device("cpu"), torch.float32)


def test_an_explicit_dtype_sets_weights_and_activations_as_to_does(checkpoint, text_model):
    loaded, moved = zoo.load(checkpoint("qwen3"), device="cpu", dtype=torch.bfloat16), text_model.to(torch.bfloat16)
    far = torch.arange(5)[None] + 70_000  # Frequencies rounded to 16 bits would turn these elsewhere.
    assert {loaded.dtype, moved.dtype, *(parameter.dtype for parameter in loaded.parameters())} == {torch.bfloat16}
    assert torch.equal(*(model(random_ids(1, 5), position_ids=far).logits for model in (loaded, moved)))
    assert_equal(moved(random_ids(1, 5), position_ids=far).logits, moved(random_ids(1, 5)).logits, tolerance=0.05)


def test_from_config_makes_seeded_weights_and_takes_ids():
    def fresh(seed):
        torch.manual_seed(seed)
        return zoo.from_config({**CONFIGS["qwen3_vl"], "dtype": "bfloat16"}, device="cpu")

    first, again, other = (fresh(seed)(random_ids(1, 4)).logits for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert first.isfinite().all()
    assert not torch.equal(first, other)
    assert {parameter.dtype for parameter in fresh(0).parameters()} == {torch.bfloat16}
    assert len(fresh(0).generate([1, 2], max_tokens=3, ignore_eos=True).tokens) == 3
    with pytest.raises(zoo.InputError, match=r"no tokenizer\.json"):
        fresh(0).generate("Hi")


def test_from_config_uses_the_tokenizer_beside_the_file(checkpoint, text_model):
    assert zoo.from_config(checkpoint("qwen3") / "config.json").processor.encode("Hi") == text_model.processor.encode(
        "Hi"
    )


def test_a_copy_of_a_model_is_independent(text_model):
    reply = text_model.generate("Hi", max_tokens=4)
    twin = copy.deepcopy(text_model)
    text_model.network.lm_head.weight.zero_()
    assert twin.generate("Hi", max_tokens=4) == reply


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "there is no device cuda:99"),
        ({"dtype": torch.int8}, "dtype must be one of"),
        ({"cache_dtype": "fp8"}, "cache_dtype must be one of"),
        ({"cache_memory": "lots"}, "cache_memory must be"),
        ({"kernels": "cuda"}, "no kernels are called"),
        ({"kernels": {"rmsnorm": "cpu"}}, r"did you mean rms_norm\?"),
        ({"max_pixels": 63}, "at least 64"),
        ({"max_memory": "lots"}, "max_memory must be"),
        ({"quantize": "fp8"}, "quantize must be .* FP8 checkpoints"),
        ({"num_layers": 4}, "from 1 to the model's 3, not 4"),
        ({"num_layers": 0}, "from 1 to the model's 3, not 0"),
        ({"key_prefix": 3}, "key_prefix must be a string"),
        ({"config": 3}, "config must be"),
        ({"revision": "main"}, "is a folder"),
    ],
)
def test_bad_options_are_named(checkpoint, options, message):
    with pytest.raises(zoo.InputError, match=message):
        zoo.load(checkpoint("qwen3_vl"), **options)


@pytest.mark.parametrize(("text", "size"), [("4GB", 4 * 10**9), ("1.5 gib", 3 << 29), ("512M", 512 * 10**6), (7, 7)])
def test_sizes(text, size):
    assert parse_size(text, "size") == size


def test_the_main_job_needs_no_peer_and_no_triton(checkpoint, vision_model, tmp_path):
    picture(24, 32).save(tmp_path / "photo.png")
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["transformers", "torchvision", "triton", "av"]))
import zoo
assert "numba" not in sys.modules
model = zoo.load({str(checkpoint("qwen3_vl"))!r}, device="cpu")
print(model.generate("What?", images=["photo.png"], max_tokens=4).tokens)
assert "torch._dynamo" not in sys.modules
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.strip() == str(vision_model.generate("What?", images=[picture(24, 32)], max_tokens=4).tokens)
