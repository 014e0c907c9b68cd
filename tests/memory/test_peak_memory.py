"""Peak resident size of whole processes, on full-size synthetic checkpoints."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import skimage
from PIL import Image

from tests.process_memory import run_measured
from tests.synthetic import synthesize

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs a machine with Linux")]

ZOO = [sys.executable, "-m", "zoo", "generate", "--device=cpu", "--ignore-eos", "--seed=0"]
# The main job, as it runs for someone who has only zoo's own dependencies.
WITHOUT_PEERS = "import sys; sys.modules.update(transformers=None, torchvision=None); import zoo.__main__"
# Two long prompts, and then two short ones, of which the last is decoded at length.
FOUR_REQUESTS = """
import sys, torch, zoo
model, length = zoo.load(sys.argv[1], device="cpu"), int(sys.argv[2])
torch.manual_seed(0)
for prompt_tokens, new_tokens in ((length, 3), (length, 1), (16, 3), (16, 33)):
    ids = torch.randint(model.config.vocab_size // 2, (prompt_tokens,)).tolist()
    model.generate(ids, max_tokens=new_tokens, temperature=0, ignore_eos=True)
"""


@pytest.fixture
def synthetic(metadata, tmp_path):
    def write(name, layers=None):
        if shutil.disk_usage(tmp_path).free < 20e9:
            pytest.skip("needs a machine with 20 GB of free disk")
        synthesize(metadata(name), tmp_path / "weights" / name, layers=layers)
        return tmp_path / "weights" / name

    yield write
    shutil.rmtree(tmp_path / "weights", ignore_errors=True)


def generate(*arguments):
    run, peak = run_measured([*ZOO, *map(str, arguments)])
    assert run.returncode == 0, run.stderr
    return run, peak


def test_qwen3_vl_4b_answers_about_a_photograph_in_2_gb_without_transformers(synthetic, tmp_path, monkeypatch):
    synthetic("Qwen3-VL-4B-Instruct")
    monkeypatch.setenv("ZOO_WEIGHTS", str(tmp_path / "weights"))
    Image.open(Path(skimage.__file__).parent / "data/coffee.png").resize((640, 480)).save(tmp_path / "photo.jpg")
    job = ["Qwen3-VL-4B", "What is this?", f"--image={tmp_path / 'photo.jpg'}", "--max-tokens=8", "--max-memory=2GB"]
    run, peak = run_measured([sys.executable, "-c", WITHOUT_PEERS, *ZOO[3:], *job])
    assert re.search(r"\[314 prompt tokens in .* 8 generated", run.stderr), run.stderr
    assert run.stdout.strip()
    assert peak <= 2e9


def test_eight_layers_of_qwen3_5_35b_generate_in_3_gb(synthetic):
    run, peak = generate(
        synthetic("Qwen3.5-35B-A3B", 8), "Tell me a story. " * 20, "--max-tokens=16", "--max-memory=3GB"
    )
    assert "16 generated" in run.stderr
    assert peak <= 3e9


def test_the_least_budget_holds_also_while_the_kernels_compile(synthetic, tmp_path, monkeypatch):
    job = [synthetic("Qwen3-0.6B", 8), "Count. " * 20, "--max-tokens=8"]
    expected, _ = generate(*job)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cold"))
    refusal = subprocess.run([*ZOO, *map(str, job), "--max-memory=100MB"], capture_output=True, text=True)
    (least,) = re.findall(r'needs max_memory="(\d+)MB"', refusal.stderr)
    run, peak = generate(*job, f"--max-memory={least}MB")
    assert run.stdout == expected.stdout
    assert 0.6 < peak / (int(least) * 1e6) <= 1


def test_quantising_never_holds_the_unquantised_model(synthetic):
    folder = synthetic("Qwen3-4B", 12)
    program = "import sys, zoo; zoo.load(sys.argv[1], device='cpu', quantize='int4', num_layers=int(sys.argv[2]))"
    few, all = (run_measured([sys.executable, "-c", program, str(folder), str(count)])[1] for count in (1, 12))
    stored = (folder / "model.safetensors").stat().st_size
    assert few < all < few + 0.3 * stored


def test_qwen3_0_6b_reads_two_prompts_of_512_within_1_2_gb_of_its_weights(synthetic):
    folder = synthetic("Qwen3-0.6B")
    for length in (64, 512):  # The first run may compile.
        run, peak = run_measured([sys.executable, "-c", FOUR_REQUESTS, str(folder), str(length)])
        assert run.returncode == 0, run.stderr
    assert peak <= 1.192e9 + 1.2e9
