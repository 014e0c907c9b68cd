import functools
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

import zoo
from scripts import synthesize
from tests.tiny import assert_equal, load_oracle, picture, random_ids

ROOT = Path(__file__).parents[2]


def python(*arguments):
    run = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    return run.stdout.decode()


def test_the_example_prints_the_reply(copy_of, tmp_path):
    copy = copy_of("qwen3_vl").edit(section="text_config", max_position_embeddings=40)
    picture(8, 8).save(tmp_path / "a.png")
    expected = zoo.load(copy).generate("Hi", images=[picture(8, 8)]).text
    assert python("scripts/generate.py", copy.folder, "Hi", tmp_path / "a.png") == expected + "\n"


def test_a_synthetic_checkpoint_loads_in_transformers_and_is_never_overwritten(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(synthesize, "_SHARD_BYTES", 100_000)
    synthesize.synthesize(checkpoint("qwen3_vl"), tmp_path / "out")
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 1
    ids = random_ids(1, 5)
    assert_equal(zoo.load(tmp_path / "out", device="cpu")(ids).logits, load_oracle(tmp_path / "out")(ids).logits)
    with pytest.raises(click.ClickException, match="exists"):
        synthesize.synthesize(checkpoint("qwen3"), tmp_path / "out")


@pytest.mark.slow
def test_the_benchmark_reports_every_contender(checkpoint):
    report = python(
        "-m", "scripts.benchmark", checkpoint("qwen3"), "--rounds=1", "--prompt-tokens=40", "--new-tokens=4"
    )
    assert re.findall(r"^\| (\w[\w ]+) \| [\d.]+ \|", report, re.MULTILINE) == [
        "zoo",
        "transformers bf16",
        "transformers fp32",
    ]


@pytest.mark.slow
def test_the_benchmark_of_blocks_reports_every_op(checkpoint, tmp_path):
    synthesize.synthesize(checkpoint("qwen3_5_moe"), tmp_path / "slice", layers=2)
    report = python("-m", "scripts.benchmark_blocks", tmp_path / "slice", "--rounds=1")
    assert re.search(r"GB/s: \d+% of", report)
    assert re.findall(r"^\| ([\w ]+) \| \d+ \|", report, re.MULTILINE) == ["Routing", "Experts", "Delta rule"] * 2


@pytest.mark.slow
def test_the_benchmark_of_limits_reports_each(checkpoint):
    run = functools.partial(python, "-m", "scripts.benchmark_limits")
    assert "% of the limit" in run("decode", checkpoint("qwen3"), "--rounds=1", "--new-tokens=2")
    assert re.search(r"40 tokens: [\d,]+ MB", run("growth", checkpoint("qwen3"), "--layers=1", "--length=40"))
