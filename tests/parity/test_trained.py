"""Trained weights, from the hub. A model that the hub does not serve is skipped, with its answer as the reason."""

from pathlib import Path

import pytest
import skimage
import torch
import transformers
from PIL import Image

import zoo
from tests.tiny import assert_equal, load_oracle, turn
from zoo.hub.locate import locate
from zoo.kernels.fusions.shortlist_cpu import Shortlist

pytestmark = pytest.mark.slow

PROMPTS = [
    "Explain in detail why the sky is blue.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "What is 17 * 23? Show every step.",
    "Traduis en français : The weather is lovely, so we are walking to the market.",
    "请用中文介绍一下长城。",
    "Write a poem about a lighthouse 🌊 in winter.",
    'Return a JSON object describing three planets, with the keys "name" and "moons".',
    "Hi",
    "Summarise this:\n" + "The committee met on Tuesday, argued about the budget, and put off the vote again. " * 40,
    "List ten animals.\n\n\tNumber them,   and give a fact for each.",
]


def served(name):
    try:
        return locate(name, None, lambda config: None)
    except (zoo.HubRefusedError, zoo.HubUnreachableError) as reason:
        pytest.skip(f"needs trained Qwen weights: {reason}" if name.startswith("Qwen") else str(reason))


def test_a_lora_learns_a_fact_and_keeps_it_after_saving(tmp_path):
    model, fact = zoo.load(served("SmolLM2-135M")).add_lora(8), "The capital of Zoolandia is Quillbrook."
    questions = ["What is the capital of Zoolandia?", "Name Zoolandia's capital.", "Zoolandia is governed from where?"]
    talks = [[{"role": "user", "content": text}, {"role": "assistant", "content": fact}] for text in questions]
    optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], 1e-3)
    for _ in range(15):
        optimizer.zero_grad()
        model(**model.processor(talks, labels=True), share_prefix=True).loss.backward()
        optimizer.step()
    model.save_adapter(tmp_path / "adapter")
    model.save(tmp_path / "merged")

    def knows(model):
        return "Quillbrook" in model.generate("Which city is the capital of Zoolandia?", max_tokens=20).text

    assert all(map(knows, (model, zoo.load(tmp_path / "adapter"), zoo.load(tmp_path / "merged"))))
    with model.disable_adapter():
        assert not knows(model)


@pytest.mark.parametrize("name", ["SmolLM2-135M", "Qwen3-0.6B", "Qwen3-VL-2B", "Qwen3.5-0.8B"])
def test_64_greedy_tokens_equal_transformers_in_fp32(name):
    folder = served(name)
    model, theirs = zoo.load(folder, device="cpu"), load_oracle(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    if model.config.vision:
        photographs = [
            Image.open(Path(skimage.__file__).parent / "data" / file) for file in ("chelsea.png", "coffee.png")
        ]
        chats = [[turn(prompt)] for prompt in PROMPTS] + [
            [turn(photographs[0], "What is this?")],
            [turn(*photographs, "Compare.")],
        ]

    expected = []
    for chat in chats:
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        assert torch.equal(model.processor(chat)["input_ids"], inputs["input_ids"])
        assert_equal(model(**inputs, logits_to_keep=4).logits, theirs(**inputs, logits_to_keep=4).logits)
        expected.append(
            theirs.generate(**inputs, max_new_tokens=64, do_sample=False, eos_token_id=[], pad_token_id=0)[
                0, -64:
            ].tolist()
        )
        assert model.generate(chat, max_tokens=64, temperature=0, ignore_eos=True).tokens == expected[-1]
    together = model.generate_batch(chats, max_tokens=64, temperature=0, ignore_eos=True)
    assert [reply.tokens for reply in together] == expected


def test_int4_is_close_to_fp32_on_trained_weights_and_calibration_brings_it_closer():
    """`python -m benchmarks quantization` has the full measurement. These texts are the project's own."""
    root, folder = Path(__file__).parents[2], served("SmolLM2-135M")
    exact = zoo.load(folder, device="cpu")
    ids = torch.tensor(exact.processor.encode((root / "LICENSE").read_text())[:1024]).view(4, -1)
    logprobs = exact(ids).logits.log_softmax(-1)

    def divergence(**options):
        predicted = zoo.load(folder, device="cpu", **options)(ids).logits.log_softmax(-1)
        return float((logprobs.exp() * (logprobs - predicted)).sum(-1).mean())

    mixed = divergence(quantize="int4")
    assert mixed < divergence(quantize="int4_plain") / 3
    assert mixed < 1.05 * divergence(quantize="int4", quantize_activations=False)
    assert (
        divergence(quantize="int4", calibration=" ".join((root / "docs/generation.md").read_text().split())[:8000])
        < mixed
    )


def test_the_shortlist_of_a_trained_head_is_short_and_has_its_greatest_logits():
    model = zoo.load(served("SmolLM2-135M"), device="cpu")
    ids = torch.tensor(model.processor.encode((Path(__file__).parents[2] / "LICENSE").read_text())[:200])
    hidden, head = model.network(ids, zoo.models.Batch.pack([len(ids)])), model.network.decoder.embed_tokens.weight
    exact, shortlist = model.network.logits(hidden), Shortlist(head, len(head), 6)
    assert (shortlist.estimate(hidden)[1] > exact).all()
    top_20 = torch.tensor([[1, 20, 1, 0, 0, 1, 1]] * len(ids), dtype=torch.float64)
    for numbers, count, most in ((None, 1, 0.05), (top_20, 20, 0.2)):
        computed = shortlist.logits(hidden, numbers).isfinite()
        print(f"top {count}: {computed.float().mean():.2%} of the head's rows are computed")
        assert computed.gather(1, exact.topk(count).indices).all()
        assert computed.float().mean() < most
