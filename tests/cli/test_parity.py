import re
import sys
import weakref

import pytest
import torch
from click.testing import CliRunner

from tests import fp8
from tests.parity.test_trained import served
from tests.tiny import CONFIGS, FAMILIES, picture
from zoo.cli import main
from zoo.inputs.patches import Patcher
from zoo.inputs.vocabulary import Vocabulary
from zoo.parity import run as running
from zoo.parity.peer import Peer
from zoo.parity.report import Report
from zoo.parity.samples import Trace


def parity(*arguments):
    return CliRunner().invoke(main, ["parity", *map(str, arguments), "--device=cpu"], catch_exceptions=False)


def verdicts(result):
    return dict(re.findall(r"^(\w+) +\S+ +\S+ +(ok|FAILED)$", result.stdout, re.MULTILINE))


@pytest.fixture
def after_loading(monkeypatch):
    """`after_loading(act)` shows `act` zoo's model."""
    load = running.load

    def arrange(act):
        def loading(*arguments, **options):
            act(model := load(*arguments, **options))
            return model

        monkeypatch.setattr(running, "load", loading)

    return arrange


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "qwen2", "qwen3_next", "qwen4", "qwen4_exp", "qwen4_moe_text"])
def test_every_family_passes_with_an_image_if_it_has_a_tower(checkpoint, family):
    result = parity(checkpoint(family))
    assert result.exit_code == 0, result.output
    assert verdicts(result) == dict.fromkeys(["embed", "0", "1", "2", "final", "logits"], "ok")
    assert f"images: {int('vision_config' in CONFIGS[family])}" in result.stdout
    assert "Top-1 agreement: 100.0%" in result.stdout


def test_own_prompts_and_images_and_fewer_layers_reach_both_sides(checkpoint, tmp_path):
    picture(90, 50).save(tmp_path / "a.png")
    images = ["--image", tmp_path / "a.png"] * 2
    result = parity(checkpoint("qwen3_5"), "--prompt=a", "--prompt=b", *images, "--max-pixels=1024", "--num-layers=2")
    assert result.exit_code == 0, result.output
    assert list(verdicts(result)) == ["embed", "0", "1", "final", "logits"]
    assert "prompts: 2, images: 2" in result.stdout


@pytest.mark.slow
def test_checkpoints_without_a_template_or_a_tokenizer_pass(copy_of):
    folder = copy_of("qwen3").edit("tokenizer_config.json", chat_template=None).folder
    assert parity(folder).exit_code == 0
    (folder / "tokenizer.json").unlink()
    assert "(96 of 96 tokens)" in parity(folder).stdout
    assert "leave out --prompt" in parity(folder, "--prompt=a").stderr


@pytest.mark.slow
def test_an_fp8_checkpoint_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(fp8, "WIDE", {"hidden_size": 128, "intermediate_size": 256})  # transformers needs whole blocks.
    result = parity(fp8.write("qwen3", tmp_path)[0].folder, "--prompt=a")
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    ("family", "weight", "first"),
    [
        ("qwen3", "layers.1.mlp.down_proj", "1"),
        ("qwen3", "lm_head", "logits"),
        ("qwen3_vl", "merger.linear_fc2", "embed"),
    ],
)
def test_a_weight_that_is_off_by_a_hundredth_fails_from_its_layer_on(checkpoint, after_loading, family, weight, first):
    def spoil(model):
        (found,) = (own for name, own in model.named_parameters() if name.endswith(f"{weight}.weight"))
        found.data = found.data * 1.01

    after_loading(spoil)
    result = parity(checkpoint(family))
    names, found = map(list, zip(*verdicts(result).items(), strict=True))
    assert found == ["ok"] * names.index(first) + ["FAILED"] * (len(names) - names.index(first))
    assert result.exit_code == 1
    assert f"tolerance of 0.0001, first at {first}" in result.stderr


def test_a_model_that_gives_nan_fails_at_any_tolerance(checkpoint, after_loading):
    after_loading(
        lambda model: model.layers[2].register_forward_hook(lambda block, args, out: out * torch.nan) and None
    )
    result = parity(checkpoint("qwen3"), "--tolerance=1e9")
    assert (result.exit_code, verdicts(result)["1"], verdicts(result)["2"]) == (1, "ok", "FAILED")


@pytest.mark.slow
def test_a_wrong_tokenizer_or_wrong_pixels_fail_though_the_networks_agree(checkpoint, monkeypatch):
    encode, patches = Vocabulary.encode_rendered, Patcher.patches
    monkeypatch.setattr(Vocabulary, "encode_rendered", lambda self, text: encode(self, text.replace("ferry", "fairy")))
    monkeypatch.setattr(Patcher, "patches", lambda self, picture: patches(self, picture) * 1.01)
    result = parity(checkpoint("qwen3_vl"))
    assert (result.exit_code, set(verdicts(result).values())) == (1, {"ok"})
    assert "in prompt 1, the ids differ from token 9 on" in result.stderr
    assert "in prompt 3, the pixels differ by 1.0e-02" in result.stderr


@pytest.mark.slow
def test_the_tolerance_follows_the_dtype_or_the_flag(checkpoint):
    folder = checkpoint("qwen3")
    result = parity(folder, "--prompt=a", "--peer-dtype=bf16")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "Tolerance: a mean error of 0.08")
    assert "needs a wider --tolerance" in parity(folder, "--prompt=a", "--quantize=int8").stderr
    assert parity(folder, "--prompt=a", "--quantize=int8", "--tolerance=0.1").exit_code == 0


def test_the_figures_are_those_of_their_definitions():
    ours, theirs = torch.tensor([[0.5, 0.5], [0.2, 0.8]]), torch.tensor([[0.25, 0.75], [0.2, 0.8]])
    states = torch.tensor([[3.0, 4.0], [300.0, 400.0]])
    moved = states + torch.tensor([[1.0, 0.0], [0.0, 0.0]])
    report = Report.of([(Trace({"0": moved}, ours.log()), Trace({"0": states}, theirs.log() + 3))])
    assert (report.errors["0"].mean, report.errors["0"].worst) == pytest.approx((0.1, 0.2))
    assert report.divergence.worst == pytest.approx(0.130812, rel=1e-4)  # 0.25 ln 0.5 + 0.75 ln 1.5
    assert (report.agreed, report.compared) == (1, 2)


def test_zoos_weights_are_gone_before_transformers_loads(checkpoint, after_loading, monkeypatch):
    weights, alive, load = [], [], Peer._load
    after_loading(lambda model: weights.extend(map(weakref.ref, model.parameters())))
    monkeypatch.setattr(
        Peer, "_load", lambda *given: alive.extend(own() is not None for own in weights) or load(*given)
    )
    assert parity(checkpoint("qwen3_vl")).exit_code == 0
    assert set(alive) == {False}


def test_weights_that_transformers_cannot_find_are_not_made_up(copy_of):
    copy = copy_of("qwen3")
    result = parity(copy.store({f"policy.{name}": own for name, own in copy.tensors().items()}).folder)
    assert result.exit_code == 1
    assert "transformers finds no weights for" in result.stderr


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--tolerance=nan", "above 0"),
        ("--prompt= ", "is empty"),
        ("--peer-dtype=int8", "--peer-dtype must be one of"),
        ("--image=a.png", "reads only text"),
    ],
)
def test_bad_flags_are_explained(checkpoint, tmp_path, monkeypatch, flag, message):
    monkeypatch.chdir(tmp_path)
    picture(8, 8).save("a.png")
    result = parity(checkpoint("qwen3"), flag)
    assert result.exit_code == 1
    assert message in result.stderr


def test_a_missing_extra_is_named_before_the_model_is_looked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'needs transformers; run pip install ".[parity]"' in parity("no such model").stderr


@pytest.mark.slow
def test_trained_weights_pass():
    result = parity(served("SmolLM2-135M"))
    assert result.exit_code == 0, result.output
    assert len(verdicts(result)) == 33


def test_a_file_beside_the_folder_s_own_weights_is_not_taken_for_them(copy_of):
    folder = copy_of("qwen3").folder
    (folder / "tuned.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    result = parity(folder / "tuned.safetensors")
    assert (result.exit_code, "other weights" in result.stderr) == (1, True)
