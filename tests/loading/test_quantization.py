import statistics

import pytest
import torch

import zoo
from tests import tiny
from tests.tiny import CONFIGS, assert_equal, dequantised, random_ids
from zoo.cli.info import weight_bytes
from zoo.kernels.compare import relative_error
from zoo.models.layers.weights import weight_of

IDS = random_ids(1, 20)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_moe"])
@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.slow_interpreted
def test_a_quantised_model_equals_its_dequantised_weights(checkpoint, backend, device, family, format):
    model = zoo.load(
        checkpoint(family), kernels=backend, device=device, dtype="fp32", quantize=format, quantize_activations=False
    )
    cache = model.new_cache()
    logits = torch.cat([model(chunk, cache=cache).logits for chunk in IDS.split([19, 1], dim=1)], dim=1)
    assert_equal(logits, dequantised(checkpoint(family), format)(IDS).logits)


def test_every_layout_of_experts_gets_the_same_codes(checkpoint, tmp_path):
    copies = {
        layout: tiny.Copy(checkpoint("qwen3_moe"), tmp_path / layout) for layout in ("separate", "fused", "transposed")
    }
    first, *others = (
        zoo.load(copy.store(tiny.experts_as(copy.tensors(), layout, 48)), quantize="int4").state_dict()
        for layout, copy in copies.items()
    )
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_int8_is_far_closer_than_int4_and_generates_what_forward_predicts(checkpoint, family):
    model, coarse, plain = (zoo.load(checkpoint(family), device="cpu", quantize=own) for own in ("int8", "int4", None))
    fine, rough = (
        statistics.median(map(relative_error, own(IDS).logits[0], plain(IDS).logits[0])) for own in (model, coarse)
    )
    assert 0 < 4 * fine < rough
    tokens = model.generate(IDS[0], max_tokens=5, ignore_eos=True).tokens
    embeds = model.get_input_embeddings()(torch.cat([IDS, torch.tensor([tokens])], 1))  # One may be the image token.
    assert tokens == model(inputs_embeds=embeds).logits[0, 19:-1, : tiny.TOKENS].argmax(1).tolist()


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_only_gates_norms_and_the_tower_stay_wide_and_info_counts_the_bytes(format):
    config = {**CONFIGS["qwen3_5_moe"], "dtype": "bfloat16"}
    model, plain = (
        zoo.from_config(config, device="cpu", quantize=format),
        zoo.from_config(config, device="meta").network,
    )
    wide = {name.split(".")[-2] for name, own in model.network.decoder.named_parameters() if own.dim() > 1}
    assert wide == {"conv1d", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b"}
    assert weight_of(model.network.lm_head).format in ("int8", "affine6")
    assert sum(t.nbytes for t in model.state_dict().values()) == weight_bytes(plain, format)
