import statistics

import pytest
import torch

import zoo
from tests.oracle import load_transformers
from tests.tiny import CONFIGS, FAMILIES, assert_equal, load_oracle, random_ids
from zoo.kernels.compare import relative_error

every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.mark.parametrize("family", CONFIGS)
def test_logits_and_every_layer_equal_transformers(load, oracle, family):
    ids = random_ids(2, 70)
    expected = oracle(family)(ids, output_hidden_states=True)
    model = load(family)
    layers = ["embed", *range(len(model.layers) - 1), "final"]
    out = model(ids, capture=layers)
    assert_equal(out.logits, expected.logits)
    for layer, theirs in zip(layers, expected.hidden_states, strict=True):
        assert_equal(out.captured[layer].flatten(2), theirs)  # transformers puts Qwen4's streams side by side.


@every_family
@pytest.mark.parametrize(
    "chunks", [(1, 129), (2, 1, 127), (63, 2, 65), (1,) * 130], ids=lambda c: "+".join(map(str, c[:3]))
)
@pytest.mark.sampled_interpreted("family")
def test_chunks_on_a_cache_equal_one_pass(load, oracle, backend, family, chunks):
    if backend == "triton":  # The interpreter takes most of a second a token. Eighteen cross the end of a page.
        chunks = chunks[:18]
    ids = random_ids(1, sum(chunks))
    model = load(family)
    cache = model.new_cache()
    logits = torch.cat([model(chunk, cache=cache).logits for chunk in ids.split(chunks, dim=1)], dim=1)
    assert_equal(logits, oracle(family)(ids).logits)
    assert cache.lengths == [sum(chunks)]


@every_family
@pytest.mark.parametrize(("side", "lengths"), [("left", [5]), ("right", [5]), ("left", [9, 3]), ("right", [3, 9])])
@pytest.mark.slow_interpreted
@pytest.mark.sampled_interpreted("family")
def test_padding_stays_out_of_the_logits_and_the_next_steps(load, oracle, family, side, lengths):
    ids, steps = random_ids(len(lengths), 9), random_ids(len(lengths), 4, seed=1)
    mask = torch.arange(9) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    model = load(family)
    cache = model.new_cache()
    first = model(ids, attention_mask=mask, cache=cache).logits.cpu()
    later = torch.cat([model(step, cache=cache).logits for step in steps.split(1, dim=1)], dim=1).cpu()
    for row, real in enumerate(mask):
        expected = oracle(family)(torch.cat([ids[row, real], steps[row]])[None]).logits[0]
        assert_equal(torch.cat([first[row, real], later[row]]), expected)
    assert not first[~mask].any()


@every_family
def test_packed_sequences_equal_their_solo_runs(load, oracle, family):
    lengths = [1, 2, 3, 63, 64, 65]
    ids = random_ids(1, sum(lengths))
    logits = load(family)(ids, position_ids=torch.cat([torch.arange(n) for n in lengths])[None]).logits
    assert_equal(logits, torch.cat([oracle(family)(part).logits for part in ids.split(lengths, dim=1)], dim=1))


@every_family
def test_segments_in_trees_equal_whole_sequences(load, oracle, device, family):
    lengths, parents = [4, 65, 1, 2, 7], [2, None, 1, None, 3]
    parts = random_ids(sum(lengths)).split(lengths)
    network = load(family).network
    logits = network.logits(network(torch.cat(parts).to(device), zoo.models.Batch.pack(lengths, parents, device)))
    for part, parent, ours in zip(parts, parents, logits.split(lengths), strict=True):
        whole = part
        while parent is not None:
            whole, parent = torch.cat([parts[parent], whole]), parents[parent]
        assert_equal(ours, oracle(family)(whole[None]).logits[0, -len(part) :])


@every_family
@pytest.mark.slow_interpreted
def test_greedy_tokens_equal_transformers(load, oracle, family):
    ids = random_ids(1, 11)
    tokens = load(family).generate(ids[0], max_tokens=6, ignore_eos=True).tokens
    logits = oracle(family)(torch.cat([ids, torch.tensor([tokens])], dim=1)).logits[0, 10:-1, :265]
    assert tokens == logits.argmax(1).tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_on_a_cpu_equal_transformers_in_fp32(copy_of, dtype):
    copy = copy_of("llama")
    copy.store({name: tensor.to(dtype) for name, tensor in copy.tensors().items()})
    model, theirs = zoo.load(copy, device="cpu"), load_oracle(copy.folder)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    for length in (1, 5, 70):
        assert_equal(model(random_ids(1, length)).logits, theirs(random_ids(1, length)).logits)


def fp16_logits(folder, backend, device, ids):
    model = zoo.load(folder, kernels=backend, device=device, dtype="float16")
    cache = model.new_cache()
    logits = torch.cat([model(chunk, cache=cache).logits for chunk in ids.split([ids.shape[1] - 1, 1], dim=1)], dim=1)
    assert logits.dtype == torch.float16
    return logits


@pytest.mark.parametrize("family", ["qwen3", "llama", "qwen3_vl"])
@pytest.mark.slow_interpreted
def test_fp16_activations_stay_near_fp32(checkpoint, oracle, backend, device, family):
    ids = random_ids(1, 20)
    assert_equal(fp16_logits(checkpoint(family), backend, device, ids), oracle(family)(ids).logits, tolerance=1e-2)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"])
@pytest.mark.slow_interpreted
def test_fp16_experts_and_states_round_like_transformers(checkpoint, oracle, backend, device, family):
    """By the median token: rounding can change the experts that one token gets, in any implementation."""
    ids, peer = random_ids(1, 40), load_transformers(checkpoint(family), torch.float16)
    peer.set_experts_implementation("eager")
    exact = oracle(family)(ids).logits[0]
    ours, theirs = (
        statistics.median(map(relative_error, logits[0], exact))
        for logits in (fp16_logits(checkpoint(family), backend, device, ids), peer(ids).logits)
    )
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize(
    "extra",
    [
        {"truncate": False, "beta_fast": 8, "beta_slow": 2},
        {"attention_factor": 1.5},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
)
def test_yarn_options_equal_transformers(copy_of, extra):
    copy = copy_of("qwen3_yarn").edit(section="rope_parameters", **extra)
    assert_equal(
        zoo.load(copy, device="cpu")(random_ids(1, 40)).logits, load_oracle(copy.folder)(random_ids(1, 40)).logits
    )
