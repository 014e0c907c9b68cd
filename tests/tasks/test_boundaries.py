"""The keywords with which transformers' collator marks sequences for FlashAttention and the delta rule."""

import pytest
import torch

import zoo
from tests.tasks.test_packing import PROMPTS, flattened
from tests.tiny import assert_equal, random_ids


@pytest.mark.parametrize("positions", [True, False])
@pytest.mark.parametrize(("lengths", "indices"), [(True, False), (False, True), (True, True)])
def test_the_collators_marks_part_the_samples(vision_model, positions, lengths, indices):
    samples = [vision_model.processor([prompt]) for prompt in PROMPTS]
    batch = flattened(samples, return_position_ids=positions, return_flash_attn_kwargs=lengths, return_seq_idx=indices)
    assert_equal(vision_model(**batch).hidden, torch.cat([vision_model(**sample).hidden for sample in samples], 1))


@pytest.mark.parametrize("ends", [[0, 2, 5, 7, 11], [0, 2, 6, 8, 12]], ids=["real tokens", "all tokens"])
def test_cumulative_lengths_may_count_the_padding_or_not(text_model, ends):
    ids, mask = random_ids(2, 6), torch.tensor([[1] * 5 + [0], [1] * 6])
    expected = text_model(ids, attention_mask=mask, position_ids=torch.tensor([[0, 1, 0, 1, 2, 3]])).logits
    assert_equal(text_model(ids, attention_mask=mask, cu_seq_lens_q=torch.tensor(ends)).logits, expected)


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"cu_seq_lens_q": [0, 2, 3]}, "cu_seq_lens_q must rise from 0 to the number of tokens, 4"),
        ({"cu_seq_lens_q": [0, 2, 4], "cu_seq_lens_k": [0, 4]}, "cu_seq_lens_q and cu_seq_lens_k do not agree"),
        ({"seq_idx": [0, 0, 1, 1]}, "seq_idx must have shape"),
    ],
)
def test_marks_that_do_not_fit_are_named(text_model, marks, message):
    with pytest.raises(zoo.InputError, match=message):
        text_model(random_ids(1, 4), **marks)
