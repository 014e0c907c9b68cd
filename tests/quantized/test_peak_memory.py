"""Peak resident size of whole processes on quantised checkpoints of Qwen3-0.6B's size."""

import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests import llama_cpp
from tests.process_memory import run_measured
from tests.quantized import tools
from tests.synthetic import synthesize
from zoo.gguf_format.header import Header

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs a machine with Linux")]

GENERATE = """
import sys, zoo
model = zoo.load(sys.argv[1], device="cpu", num_layers=int(sys.argv[2]))
model.generate(list(range(8)), max_tokens=4, temperature=0, ignore_eos=True)
"""


@pytest.fixture(scope="module")
def source(metadata, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    synthesize(metadata("Qwen3-0.6B"), folder / "source")
    yield folder / "source"
    shutil.rmtree(folder)


def peak_of(*arguments):
    run, peak = run_measured([sys.executable, *map(str, arguments)])
    assert run.returncode == 0, run.stderr
    return peak


def assert_takes_its_own_size(path, block_bytes):
    """The runtime's own is what a model of one block takes. The first run may compile."""
    _, few, whole = (peak_of("-c", GENERATE, path, blocks) for blocks in (28, 1, 28))
    print(f"{path.name}: {(whole - few) / (block_bytes * 27 / 28):.3f} of the blocks' bytes")
    assert whole - few < 1.1 * block_bytes * 27 / 28


def test_a_gguf_takes_the_size_of_its_file(source):
    path = source.parent / "Q4_K_M.gguf"
    llama_cpp.convert([source, "--outtype=bf16", f"--outfile={source.parent}/BF16.gguf"])
    llama_cpp.program("llama-quantize", source.parent / "BF16.gguf", path, "Q4_K_M")
    assert_takes_its_own_size(path, sum(entry.size for entry in Header.read(path).entries if "blk" in entry.name))


def test_a_checkpoint_that_is_repacked_does_not_keep_both_copies(source):
    def pack(weight):
        """Random codes in GPTQ's layout."""
        rows, depth = weight.shape
        words = torch.randint(2**31 - 1, (depth // 8 + depth // 128, rows), dtype=torch.int32)
        zeros, scales = words[depth // 8 :, : rows // 8], torch.full((depth // 128, rows), 1e-3).half()
        return {"qweight": words[: depth // 8], "qzeros": zeros, "scales": scales}, torch.zeros(1)

    folder = tools.write(source, source.parent / "gptq", pack, {"quant_method": "gptq", "group_size": 128})
    tensors = load_file(folder / "model.safetensors")
    assert_takes_its_own_size(folder, sum(x.nbytes for name, x in tensors.items() if ".layers." in name))


def test_the_command_quantises_in_far_less_memory_than_the_model(source):
    runtime = peak_of("-c", GENERATE, source, 1) - 2 * 151_936 * 1024  # less the head, which generating reads
    peak = peak_of("-m", "zoo", "quantize", source, source.parent / "int4")
    print(f"quantize: {peak / 1e6:.0f} MB, of which the runtime {runtime / 1e6:.0f}")
    assert peak - runtime < 0.35 * (source / "model.safetensors").stat().st_size
