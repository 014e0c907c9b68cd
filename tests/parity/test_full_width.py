import shutil

import pytest
import torch

import zoo
from tests.process_memory import available_memory
from tests.synthetic import synthesize
from tests.tiny import assert_equal, load_oracle

pytestmark = pytest.mark.slow


def test_one_period_of_qwen3_5_35b_equals_transformers_in_fp32(metadata, tmp_path):
    if shutil.disk_usage(tmp_path).free < 12e9 or available_memory() < 20.5e9:
        pytest.skip("needs a machine with 12 GB of free disk and 20.5 GB of free memory")
    torch.use_deterministic_algorithms(False)
    folder, ids = tmp_path / "slice", torch.randint(248_000, (1, 140))
    try:
        synthesize(metadata("Qwen3.5-35B-A3B"), folder, layers=4)
        expected = load_oracle(folder)(ids).logits
        model = zoo.load(folder, device="cpu", vision=False)
        assert_equal(model(ids).logits, expected)
        cache = model.new_cache()
        chunks = [model(chunk, cache=cache).logits for chunk in ids.split([63, 2, 72, 1, 1, 1], dim=1)]
        assert_equal(torch.cat(chunks, dim=1), expected)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
