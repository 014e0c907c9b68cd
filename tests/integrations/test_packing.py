"""Sequences that share a row of a patched hybrid model give what they give alone."""

import pytest
import torch
from transformers import DataCollatorWithFlattening

import zoo
from tests import tiny
from tests.integrations.pairs import load
from zoo.integrations.transformers import patch

SEQUENCES = [tiny.random_ids(length, seed=length) for length in (7, 1, 70, 2)]
ALL_KEYWORDS = {"return_flash_attn_kwargs": True, "return_seq_idx": True}
ONLY_POSITIONS = dict.fromkeys(["seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"])
BLOCK_MASK = torch.block_diag(*(torch.ones(len(ids), len(ids)).tril() for ids in SEQUENCES)).bool()[None, None]


def packed(**options):
    batch = DataCollatorWithFlattening(**options)([{"input_ids": ids.tolist()} for ids in SEQUENCES])
    del batch["labels"]
    return batch


def assert_as_alone(patched, plain, batch):
    logits = patched(**batch).logits.flatten(0, 1)
    alone = torch.cat([plain(ids[None], use_cache=False).logits[0] for ids in SEQUENCES])
    tiny.assert_equal(logits, alone)
    losses = logits.square().mean(), alone.square().mean()
    tiny.assert_same_gradients(tiny.gradients(patched, losses[0]), tiny.gradients(plain, losses[1]))


@pytest.mark.parametrize("options", [{}, {"return_seq_idx": True}, ALL_KEYWORDS], ids=["positions", "seq_idx", "all"])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next"])
def test_packed_sequences_stay_apart(checkpoint, family, options):
    assert_as_alone(patch(load(checkpoint(family))), load(checkpoint(family)), packed(**options))


def test_a_mask_of_blocks_goes_with_declared_sequences(checkpoint):
    batch = {**packed(return_seq_idx=True), "attention_mask": BLOCK_MASK}
    assert_as_alone(patch(load(checkpoint("qwen3_5_text"))), load(checkpoint("qwen3_5_text")), batch)


def test_qwen4_keeps_apart_the_sequences_of_cumulative_lengths(checkpoint):
    assert_as_alone(patch(load(checkpoint("qwen4_text"))), load(checkpoint("qwen4_text")), packed(**ALL_KEYWORDS))


def test_packed_sequences_stay_apart_under_gradient_checkpointing(checkpoint):
    patched = patch(load(checkpoint("qwen3_5_text"))).train()
    patched.activation_checkpointing_enable()
    assert_as_alone(patched, load(checkpoint("qwen3_5_text")), packed())


def test_several_packed_rows_with_empty_sequences_at_the_end(checkpoint):
    patched, plain = patch(load(checkpoint("qwen3_5_text"))), load(checkpoint("qwen3_5_text"))
    ids, positions = tiny.random_ids(2, 5), torch.tensor([[0, 1, 0, 1, 2], [0, 1, 2, 3, 0]])
    boundaries = torch.tensor([0, 2, 5, 9, 10, 10, 10])
    logits = patched(ids, position_ids=positions, cu_seq_lens_q=boundaries, use_cache=False).logits
    alone = [plain(part[None]).logits[0] for part in ids.flatten().split([2, 3, 4, 1])]
    tiny.assert_equal(logits.flatten(0, 1), torch.cat(alone))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_5_text", {"use_cache": True}, "use_cache=False"),
        ("qwen3_5_text", {"use_cache": True, **ONLY_POSITIONS}, "use_cache=False"),
        ("qwen3_5_text", {"attention_mask": BLOCK_MASK, **ONLY_POSITIONS}, "pass seq_idx or cu_seq_lens_q"),
        ("qwen4_text", ONLY_POSITIONS, "pass cu_seq_lens_q"),
        ("qwen3_5_text", {"position_ids": None}, "attention would mix"),
        ("qwen3_5_text", {"attention_mask": torch.ones(1, 80)}, "attention would mix"),
        ("qwen4_text", {"cu_seq_lens_q": None}, "pass cu_seq_lens_q"),
        ("qwen4_exp", {}, "n-gram layers"),
    ],
)
def test_packing_that_another_layer_would_ignore_is_refused(checkpoint, family, changes, message):
    with pytest.raises(zoo.ZooError, match=message):
        patch(load(checkpoint(family)))(**{**packed(**ALL_KEYWORDS), "use_cache": False, **changes})
