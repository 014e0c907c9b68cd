import pytest

import zoo
from tests import synthetic
from tests.tiny import assert_equal, load_oracle, random_ids


def test_a_synthetic_checkpoint_loads_in_transformers_and_is_never_overwritten(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "_SHARD_BYTES", 100_000)
    synthetic.synthesize(checkpoint("qwen3_vl"), tmp_path / "out")
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 1
    ids = random_ids(1, 5)
    assert_equal(zoo.load(tmp_path / "out", device="cpu")(ids).logits, load_oracle(tmp_path / "out")(ids).logits)
    with pytest.raises(FileExistsError, match="exists"):
        synthetic.synthesize(checkpoint("qwen3"), tmp_path / "out")
