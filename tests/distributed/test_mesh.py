import contextlib
import copy
import os
import re
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import zoo
from tests import fp8, tiny
from tests.distributed.processes import processes, torchrun
from tests.drafting import Oracle
from tests.retrieval.folders import TEXTS, edit_tokenizer
from tests.tiny import assert_equal, assert_same_gradients, conversation, gradients, picture, random_ids, turn
from zoo.loading.plan import with_fused_experts
from zoo.models.network import build_on_meta
from zoo.parallel.sharding import cut_of, require_divisible

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def both(mesh, folder, **options):
    return zoo.load(folder, mesh=mesh, **options), zoo.load(folder, device="cpu", **options)


def prompts_for(model):
    return [[turn("What is this?", *[picture(16, 24)] * bool(model.config.vision))], "Tell me more."]


def same_results(mesh, folder, options=None, tolerance=1e-4):
    ours, whole = both(mesh, folder, **options or {})
    batch = whole.processor(prompts := prompts_for(whole))
    assert ours.config == whole.config
    assert_equal(ours(**batch).logits, whole(**batch).logits, tolerance)
    for _ in range(2):  # The second time from kept prefixes and recorded steps.
        replies = [[reply.tokens for reply in model.generate_batch(prompts, **GREEDY)] for model in (ours, whole)]
        assert replies[0] == replies[1]
    held = [sum(own.nbytes for own in model.layers.state_dict().values()) for model in (ours, whole)]
    return held[0] / held[1]


def same_gradients(mesh, folder, again=False):
    ours, whole = (model.requires_grad_() for model in both(mesh, folder))
    if again:
        ours.gradient_checkpointing_enable()
    talks = [conversation("Look", *[picture(16, 16)] * bool(whole.config.vision)), conversation("Is it so?")]
    batch = whole.processor(talks, labels=True) | {"balance_loss": float(bool(whole.config.moe)) or False}
    actual, expected = (
        gradients(model, model(**batch).loss - model.score("Hi", ["a", "bcd"]).mean()) for model in (ours, whole)
    )
    for name in expected:
        path, _, attribute = name.rpartition(".")
        expected[name] = cut_of(whole.get_submodule(path), attribute, mesh.size()).take(expected[name], dist.get_rank())
    assert_same_gradients(actual, expected, 1e-4)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "qwen3_5_moe"])
def test_two_processes_give_the_results_of_one_from_half_the_blocks(pair, checkpoint, family):
    assert all(0.5 < share < 0.53 for share in pair.run(same_results, checkpoint(family)))
    pair.run(same_gradients, checkpoint(family), family == "qwen3_5_moe")


def same_retrieval(mesh, folder):
    ours, whole = both(mesh, folder)
    assert_equal(ours.embed(TEXTS, "Find it"), whole.embed(TEXTS, "Find it"))
    assert_equal(ours.rerank("Which?", TEXTS).logit(), whole.rerank("Which?", TEXTS).logit())
    torch.manual_seed(dist.get_rank())
    return zoo.load(folder, mesh=mesh, num_labels=2).classify("Which?").tolist()


def test_ranks_embed_and_rerank_as_one_process_and_draw_the_same_new_head(pair, copy_of):
    first, second = pair.run(same_retrieval, edit_tokenizer(copy_of("qwen3")).folder)
    assert first == second


def test_ranks_that_outnumber_the_key_heads_share_them(tmp_path, checkpoint):
    with processes(4, tmp_path) as four:
        four.run(same_results, checkpoint("qwen3_moe"))
        four.run(same_gradients, checkpoint("qwen3_moe"))
        four.run(saves_whole, checkpoint("qwen3_moe"), tmp_path / "saved")


def wide(family, folder):
    """Its slices are whole groups of codes."""
    sizes = {"hidden_size": 64, "num_attention_heads": 8, "intermediate_size": 128, "moe_intermediate_size": 128}
    config = tiny.CONFIGS[family]
    if "text_config" not in config:
        return tiny.write(family, folder, **sizes)
    vision = config["vision_config"] | {"out_hidden_size": 64}
    return tiny.write(family, folder, text_config=config["text_config"] | sizes, vision_config=vision)


@pytest.mark.parametrize(("family", "layout"), [("qwen3_moe", "separate"), ("qwen3_vl_moe", "transposed")])
def test_slices_are_quantised_as_the_whole_is(pair, tmp_path, family, layout):
    source = tiny.Copy(wide(family, tmp_path / "source"), tmp_path / "copy")
    source.store(tiny.experts_as(source.tensors(), layout, 64))
    pair.run(same_results, source.folder, {"quantize": "int4", "quantize_activations": False})


def test_fp8_is_cut_with_its_scales(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(fp8, "WIDE", {"hidden_size": 144, "intermediate_size": 256, "head_dim": 128})
    monkeypatch.setattr(fp8, "EXPERTS", {"num_experts": 3, "moe_intermediate_size": 256})
    pair.run(same_results, fp8.write("qwen3_moe", tmp_path)[0].folder)


def sampled(mesh, folder):
    ours, whole = both(mesh, folder)
    seeded = {"temperature": 1, "seed": 3, "max_tokens": 12, "ignore_eos": True}
    expected = whole.generate("ab ab ab", **seeded).tokens
    for speculate in ("ngram", "mtp"):
        assert ours.generate("ab ab ab", speculate=speculate, **seeded).tokens == expected
    return [reply.tokens for reply in ours.generate_batch(["Hi"] * 2, **seeded | {"seed": None})]


def test_ranks_draw_the_same_tokens_with_no_seed_and_with_drafts(pair, copy_of):
    source = copy_of("qwen3_5_moe")
    Oracle(source.folder).store(source)
    first, second = pair.run(sampled, source.folder)
    assert first == second
    assert first[0] != first[1]


def saves_whole(mesh, folder, target):
    ours, whole = both(mesh, folder)
    ours.save(target)
    whole.save(alone := target.with_name(f"alone {dist.get_rank()}"))
    saved, expected = ({path.name: path.read_bytes() for path in own.iterdir()} for own in (target, alone))
    assert saved == expected
    assert_equal(ours(ids := random_ids(1, 5)).logits, whole(ids).logits)
    with pytest.raises(zoo.StorageError):
        ours.save(target / "config.json" / "below a file")


def test_saving_joins_the_slices(pair, checkpoint, tmp_path):
    pair.run(saves_whole, checkpoint("qwen3_5_moe"), tmp_path / "saved")


def resident_share(mesh, folder):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    zoo.load(folder, mesh=mesh, num_layers=1)(random_ids(1, 2))  # Loads the kernels.
    before, model = resident(), zoo.load(folder, mesh=mesh)
    model(random_ids(1, 2))
    return (resident() - before) / (folder / "model.safetensors").stat().st_size


def test_only_its_slices_stay_in_a_rank_s_memory(pair, tmp_path):
    config = tiny.CONFIGS["qwen3"] | {"hidden_size": 1024, "intermediate_size": 16384, "num_hidden_layers": 2}
    zoo.from_config(config, device="cpu").save(tmp_path / "wide")
    assert all(share < 0.65 for share in pair.run(resident_share, tmp_path / "wide"))


def refusals(mesh, folder, narrow, vision):
    model, rank = zoo.load(folder, mesh=mesh), dist.get_rank()
    for message, call in {
        "delta rule do not divide among 2 ranks; a mesh of 1 would": lambda: zoo.load(narrow, mesh=mesh),
        "DeviceMesh": lambda: zoo.load(folder, mesh=2),
        "one dimension": lambda: zoo.load(folder, mesh=dist.init_device_mesh("cpu", (1, 2))),
        "max_memory": lambda: zoo.load(folder, mesh=mesh, max_memory="4GB"),
        "leave device out": lambda: zoo.load(folder, mesh=mesh, device="meta"),
        "add_lora": model.add_lora,
        "copied": lambda: copy.deepcopy(model),
        "same inputs": lambda: model(random_ids(1, 4, seed=rank)),
        "same calls": lambda: model.generate("Hi", max_tokens=1 + rank),
        "these differ": lambda: model.score("Hi", ["ab"[rank]]),
    }.items():  # fmt: skip
        with pytest.raises(zoo.ZooError, match=message):
            call()
    seeing, pictures = zoo.load(vision, mesh=mesh), [picture(16, 16, rank)]
    for call in (
        lambda: model.features("Hi", layers=rank),
        lambda: model(inputs_embeds=torch.full((1, 2, 48), 1.0 + rank)),
        lambda: seeing.generate("Hi", images=pictures),
        lambda: seeing.features("Hi", images=pictures),
        lambda: seeing.score("Hi", ["a"], images=pictures),
    ):
        with pytest.raises(zoo.InputError, match="these differ"):
            call()
    hook = contextlib.nullcontext() if rank else model.layers[0].register_forward_hook(lambda *_: None)
    with hook, pytest.raises(zoo.InputError, match="hooks"):
        model.generate("Hi")
    return model.generate("Hi", **GREEDY).tokens


def test_what_cannot_work_is_refused_and_the_model_goes_on(pair, checkpoint, text_model):
    replies = pair.run(refusals, *map(checkpoint, ["qwen3", "qwen3_5", "qwen3_vl"]))
    assert replies == [text_model.generate("Hi", **GREEDY).tokens] * 2


@pytest.mark.parametrize(
    ("name", "most"), [("Qwen3-VL-4B-Instruct", 5), ("Qwen3.5-397B-A17B", 4), ("Qwen3-30B-A3B-FP8", 1)]
)
def test_an_impossible_split_names_the_sizes_that_work(metadata, name, most):
    sizes = ", ".join(str(2**power) for power in range(most + 1))
    with pytest.raises(zoo.InputError, match=f"among 3 ranks; a mesh of {sizes} would work"):
        require_divisible(build_on_meta(with_fused_experts(zoo.models.Config.read(metadata(name))), "auto"), 3)


def dies_midway(mesh, folder):
    for count, _ in enumerate(zoo.load(folder, mesh=mesh).stream("Hi", **GREEDY)):
        if count == 5 and dist.get_rank():
            os._exit(1)


def test_a_rank_that_dies_ends_the_other_with_an_error(tmp_path, checkpoint):
    with processes(2, tmp_path) as doomed:
        survivor, dead = (future.exception(120) for future in doomed.start(dies_midway, checkpoint("qwen3")))
    assert isinstance(dead, BrokenProcessPool)
    assert re.search("[Cc]onnection (closed|reset)|Broken pipe", str(survivor))


def test_the_manual_s_script_prints_one_reply(checkpoint, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", Path("docs/devices.md").read_text(), re.DOTALL)
    (script := tmp_path / "script.py").write_text(code.replace("Qwen3.5-35B-A3B", str(checkpoint("qwen3_5_moe"))))
    printed, log = torchrun(2, script).communicate(timeout=600)
    expected = zoo.load(checkpoint("qwen3_5_moe"), device="cpu").generate("Why is the sky blue?", max_tokens=64).text
    assert printed == expected.replace("\r\n", "\n").replace("\r", "\n") + "\n", log
