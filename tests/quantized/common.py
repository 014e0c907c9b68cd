"""Tiny models that are wide enough for blocks of 256, and what every quantised model must do."""

import copy
import json
import pickle

import pytest
import torch
import torch.distributed as dist

import zoo
from tests import tiny
from tests.drafting import Oracle
from tests.tiny import assert_equal, assert_same_gradients, gradients, picture, random_ids, turn
from zoo.checkpoint.input_files import PROCESSOR_FILES
from zoo.kernels.compare import relative_error
from zoo.models.layers.weights import declared_weights, set_weight, weight_of
from zoo.saving.quantized import quantized_weights

IDS = random_ids(1, 20)
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
UNROUNDED = {"quantize_activations": False}
_WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 256}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def write_wide(family, folder):
    """Qwen3.5 with a tower gets an MTP head."""
    config = tiny.CONFIGS[family]
    text = config.get("text_config", config) | _WIDE | (_EXPERTS if "moe" in family else {})
    if "3_5" in family:
        text |= _DELTA | {"shared_expert_intermediate_size": 256} if "moe" in family else _DELTA
        text |= {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
    elif "moe" in family:
        text |= {"norm_topk_prob": True, "mlp_only_layers": [], "moe_intermediate_size": 768}  # No stack is square.
    if "mrope_section" in text["rope_parameters"]:
        text["rope_parameters"] = text["rope_parameters"] | {
            "mrope_section": [4, 2, 2] if "3_5" in family else [12, 10, 10]
        }
    text["num_hidden_layers"] = 2
    changes = text
    if "text_config" in config:
        vision = {"out_hidden_size": 256, "hidden_size": 64, "intermediate_size": 96, "patch_size": 16}
        changes = {"text_config": text, "vision_config": config["vision_config"] | vision}
    written = tiny.Copy(tiny.write(family, folder / "source", **changes), folder / "model")
    tokenizer = json.loads((written.folder / "tokenizer.json").read_text())["model"]
    merged = {
        "vocab": tokenizer["vocab"] | tiny.ID | {"zq": tiny.TOKENS},
        "merges": [["z", "q"]],
    }  # GGUF needs a merge.
    written.edit("tokenizer.json", "model", **merged)
    for name in PROCESSOR_FILES.values() if "text_config" in config else ():
        written.edit(name, patch_size=16)
    if family == "qwen3_vl_moe":  # As published.
        written.store(tiny.experts_as(written.tensors(), "transposed", 256))
    if "3_5" in family and "text_config" in config:
        Oracle(written.folder).store(written)
        written.edit(section="text_config", mtp_num_hidden_layers=1)
    return written.folder


def weights_of(model):
    """In fp32, by their names."""
    weights = {name: weight_of(owner, attribute) for name, owner, attribute, _ in declared_weights(model.network)}
    return {name: x.float() if isinstance(x, torch.Tensor) else x.dequantize() for name, x in weights.items()}


def decoded(model):
    """A copy with plain fp32 weights."""
    plain, weights = copy.deepcopy(model), weights_of(model)
    for name, owner, attribute, _ in list(declared_weights(plain.network)):
        set_weight(owner, attribute, weights[name])
    return plain


def inputs_for(model):
    return model.processor([turn("What is this?", *[picture(256, 256)] * bool(model.config.vision))])


def assert_logits_equal_transformers(model, folder):
    """On the decoded weights."""
    plain, inputs = decoded(model), inputs_for(model)
    plain._saver._origin.untouched.clear()
    plain.save(folder, dtype=torch.float32)
    assert_equal(model(**inputs, logits_to_keep=8).logits, tiny.load_oracle(folder)(**inputs, logits_to_keep=8).logits)


def assert_rounded_inputs_combine_with_options(source, **options):
    """Rounding magnifies a difference in the last bit, so only what computes alike is compared exactly."""
    model, exact = zoo.load(source, device="cpu", **options), zoo.load(source, device="cpu", **options, **UNROUNDED)
    logits = model(IDS).logits
    assert relative_error(logits, exact(IDS).logits) < 0.1
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, logits)
    assert torch.equal(zoo.load(source, device="cpu", max_memory="1TB", **options)(IDS).logits, logits)
    assert model.generate(IDS[0], speculate="ngram", **GREEDY).tokens == model.generate(IDS[0], **GREEDY).tokens
    trained = []
    for learner in (model, exact):
        torch.manual_seed(0)
        learner.add_lora(2, targets=["attention", *["experts"] * bool(model.config.moe)])
        trained.append(torch.cat([x.flatten() for x in gradients(learner, learner(IDS, labels=IDS).loss).values()]))
    assert relative_error(*trained) < 0.2


def assert_every_option_works(source, folder, **options):
    assert_rounded_inputs_combine_with_options(source, **options)
    options |= UNROUNDED
    model = zoo.load(source, device="cpu", **options)
    assert quantized_weights(model.network)
    plain, logits = decoded(model), model(IDS).logits
    assert_equal(logits, plain(IDS).logits)
    tokens = plain.generate(IDS[0], **GREEDY).tokens
    for speculate in (None, "ngram", *["mtp"] * (model._runtime.load_draft_head is not None)):
        assert model.generate(IDS[0], speculate=speculate, **GREEDY).tokens == tokens
    assert_equal(model.features(["One", "Two more"])["final"], plain.features(["One", "Two more"])["final"])
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, logits)

    streamed = zoo.load(source, device="cpu", max_memory="1TB", **options)
    for name, owner, attribute, declaration in declared_weights(streamed.network):
        assert declaration.role is None or owner.place.files.holding(getattr(owner, attribute)), name
    assert_equal(streamed(IDS).logits, logits)
    assert streamed.generate(IDS[0], **GREEDY).tokens == tokens

    model.save(folder / "saved")
    reloaded = zoo.load(folder / "saved", device="cpu", **UNROUNDED)
    assert torch.equal(reloaded(IDS).logits, logits)
    assert_mapped(reloaded, folder / "saved")
    if model._runtime.load_draft_head:
        assert reloaded.generate(IDS[0], speculate="mtp", **GREEDY).tokens == tokens

    trained = []
    for learner in (model, plain):
        torch.manual_seed(0)
        learner.add_lora(
            2, targets=["attention", *["experts"] * bool(model.config.moe), *["delta_rule"] * bool(model.config.delta)]
        )
        for parameter in (parameter for parameter in learner.parameters() if parameter.requires_grad):
            parameter.data.normal_(std=0.05)
        trained.append(gradients(learner, learner(IDS, labels=IDS).loss))
    assert_same_gradients(*trained)
    model.save_adapter(folder / "adapter")
    assert_equal(zoo.load(source, device="cpu", adapter=folder / "adapter", **options)(IDS).logits, plain(IDS).logits)
    with pytest.raises(zoo.InputError, match="cannot be merged into quantised"):
        model.save(folder / "merged")


def assert_mapped(model, folder):
    """Codes and scales are the file's own pages, so loading has done no work on them."""
    lines = (line.split(maxsplit=5) for line in open("/proc/self/maps") if str(folder) in line)  # noqa: PTH123, SIM115
    spans = [[int(address, 16) for address in line[0].split("-")] for line in lines]
    for name, weight in quantized_weights(model.network).items():
        for part in filter(torch.numel, (weight.values, weight.scales)):
            assert any(start <= part.data_ptr() < end for start, end in spans), name


def assert_triton_agrees(source):
    pytest.importorskip("tests.gpu.interpreter", exc_type=ModuleNotFoundError)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = zoo.load(source, device=device, kernels="triton", dtype="fp32", vision=False, num_layers=1)
    cache, ids = model.new_cache(), IDS[:, :3]
    with torch.no_grad():
        logits = torch.cat([model(chunk, cache=cache).logits for chunk in ids.split([2, 1], dim=1)], dim=1)
    assert_equal(logits, zoo.load(source, device="cpu", num_layers=1, **UNROUNDED)(ids).logits)


def agrees_on_a_mesh(mesh, source):
    """Runs in each rank."""
    ours, whole = zoo.load(source, mesh=mesh, **UNROUNDED), zoo.load(source, device="cpu", **UNROUNDED)
    assert_equal(ours(IDS).logits, whole(IDS).logits)
    assert ours.generate(IDS[0], **GREEDY).tokens == whole.generate(IDS[0], **GREEDY).tokens
    return dist.get_rank()
