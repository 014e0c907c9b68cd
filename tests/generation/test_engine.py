import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

import zoo
from tests.tiny import FAMILIES, ID, TOKENS, VISION_FAMILIES, assert_nothing_held, picture, random_ids, saying, turn
from zoo.engine import limits


def test_thinking_is_split_from_the_answer_and_the_message_is_ready(text_model):
    reply = saying(text_model, "<think>\nHm.\n</think>\n\nYes.<|im_end|>").generate("Hi")
    assert (reply.reasoning, reply.text, reply.finish_reason, reply.prompt_tokens) == ("Hm.", "Yes.", "stop", 21)
    assert reply.message == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    assert reply.tokens[-1] == ID["<|im_end|>"]


@pytest.mark.parametrize(("thinking", "reasoning", "text"), [(True, "Let m", ""), (False, "", "Let m")])
def test_cut_off_text_is_reasoning_only_when_the_prompt_opened_the_block(text_model, thinking, reasoning, text):
    reply = saying(text_model, "Let me see").generate("What is\n<think>\n", thinking=thinking, max_tokens=5)
    assert (reply.reasoning, reply.text, reply.finish_reason) == (reasoning, text, "length")


def test_four_byte_tokens_stream_as_one_emoji_and_the_last_piece_has_the_reply(text_model):
    pieces = list(saying(text_model, "a🦙b<|im_end|>").stream("Hi"))
    assert [piece.text for piece in pieces] == ["a", "", "", "", "🦙", "b", ""]
    assert [piece.reply and piece.reply.text for piece in pieces] == [None] * 6 + ["a🦙b"]


def test_a_character_cut_off_by_the_limit_is_marked(text_model):
    assert saying(text_model, "a🦙").generate("Hi", max_tokens=3).text == "a\N{REPLACEMENT CHARACTER}"


def test_stop_strings_end_the_answer_and_not_the_thinking(text_model):
    reply = saying(text_model, "<think>a END</think>one END two").generate("Hi", stop="END")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("a END", "one ", "stop")


@pytest.mark.parametrize(
    "end", ["<|endoftext|>", "<|im_end|>", "<|vision_end|>"], ids=["config", "tokenizer", "generation config"]
)
def test_an_end_token_from_any_source_stops_the_reply_unless_ignored(copy_of, end):
    copy = copy_of("qwen3").edit("generation_config.json", eos_token_id=[ID["<|vision_end|>"]])
    assert saying(zoo.load(copy, device="cpu"), f"a{end}b").generate("Hi", max_tokens=3).text == "a"
    assert saying(zoo.load(copy, device="cpu"), f"a{end}b").generate("Hi", max_tokens=3, ignore_eos=True).text == "ab"


def test_an_id_beyond_the_tokenizer_is_never_chosen(text_model):
    text_model.network.lm_head.register_forward_hook(
        lambda module, args, logits: logits + 99 * (torch.arange(288) >= TOKENS)
    )
    for temperature in (0, 1):
        assert max(text_model.generate("Hi", max_tokens=30, temperature=temperature).tokens) < TOKENS


def test_a_generated_image_token_is_just_a_token(vision_model):
    assert saying(vision_model, "<|image_pad|>a").generate("Hi", max_tokens=2).text == "<|image_pad|>a"


def test_nan_logits_raise_and_free_the_cache(text_model):
    text_model.layers[0].mlp.down_proj.weight[0, 0] = math.nan
    with pytest.raises(zoo.NumericalError, match="NaN"):
        text_model.generate("Hi")
    assert text_model._driver.engine.pool.pages.in_use == 0


def test_generation_ends_when_the_context_is_full(text_model):
    reply = text_model.generate(random_ids(1022), ignore_eos=True)
    assert (len(reply.tokens), reply.finish_reason) == (3, "length")


def test_seeds_repeat_and_differ_and_default_to_pytorchs_generator(text_model):
    def draw(seed):
        return tuple(text_model.generate("Hi", max_tokens=12, temperature=1, seed=seed, ignore_eos=True).tokens)

    assert len({draw(0), draw(0), draw(1), draw(-1)}) == 3
    torch.manual_seed(5)
    first, second = draw(None), draw(None)
    torch.manual_seed(5)
    assert draw(None) == first != second


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.8, "top_k": 9, "seed": 3, "repetition_penalty": 1.3}], ids=["greedy", "seeded"]
)
def test_a_batch_equals_its_solo_runs_in_any_chunking(checkpoint, monkeypatch, family, options):
    model = zoo.load(checkpoint(family), device="cpu")
    prompts = [random_ids(length, seed=length) for length in (1, 40, 2, 17, 3)] + ["Hi"]
    if model.config.vision:
        prompts[2:2] = [[turn(picture(16, 40), "a", picture(24, 8))], [turn("b", picture(8, 8))]]
    solo = [model.generate(prompt, max_tokens=10, **options) for prompt in prompts]
    monkeypatch.setattr(limits, "PREFILL_CHUNK", {"cpu": 7})
    monkeypatch.setattr(model._driver.engine.runner, "max_running", 3)
    assert model.generate_batch(prompts, max_tokens=10, **options) == solo
    assert_nothing_held(model)


def test_a_batch_that_exceeds_cache_memory_takes_turns(checkpoint, text_model):
    small, prompts = zoo.load(checkpoint("qwen3"), device="cpu", cache_memory="40kB"), list(random_ids(5, 20))
    assert small.generate_batch(prompts, max_tokens=9) == text_model.generate_batch(prompts, max_tokens=9)
    with pytest.raises(zoo.CacheFullError):
        small.stream(random_ids(100))


def test_a_bad_prompt_in_a_batch_is_named_and_no_prompts_give_no_replies(text_model):
    with pytest.raises(zoo.InputError, match="prompt 1: the prompt is empty"):
        text_model.generate_batch(["Hi", ""])
    assert text_model.generate_batch([]) == []


@pytest.mark.parametrize("call", ["generate", "stream"])
def test_the_output_of_a_processor_is_refused_with_what_to_give_instead(vision_model, call):
    with pytest.raises(zoo.InputError, match=r"input_ids.*the text or messages"):
        getattr(vision_model, call)(**vision_model.processor(["Hi"]), max_new_tokens=2)
    with pytest.raises(zoo.InputError, match="the prompt is empty"):
        getattr(vision_model, call)()


def test_a_picture_needs_no_text(vision_model):
    options = {"images": [Image.new("RGB", (40, 16), "red")], "max_tokens": 3, "temperature": 0}
    assert vision_model.generate(**options).tokens == vision_model.generate("", **options).tokens


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_interleaved_streams_of_text_and_different_pictures_equal_their_cold_runs(checkpoint, family):
    requests = [[Image.new("RGB", (40, 16), "red")], None, [Image.new("RGB", (40, 16), "blue")]]
    options = {"max_tokens": 8, "ignore_eos": True}
    cold = [zoo.load(checkpoint(family)).generate("Colour?", images=images, **options) for images in requests]
    model = zoo.load(checkpoint(family))
    *_, last = zip(*(model.stream("Colour?", images=images, **options) for images in requests), strict=True)
    assert [piece.reply for piece in last] == cold
    assert cold[0] != cold[2]


def test_a_dropped_stream_frees_its_cache_and_leaves_autograd_on(text_model):
    stream = text_model.requires_grad_().stream("Hi", ignore_eos=True)
    next(stream)
    assert torch.is_grad_enabled()
    assert text_model._driver.engine.pool.pages.in_use
    del stream
    assert_nothing_held(text_model)


def test_threads_can_share_a_model(checkpoint, text_model):
    prompts, fresh = [random_ids(n) for n in range(5, 100, 12)], zoo.load(checkpoint("qwen3"), device="cpu")
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda prompt: fresh.generate(prompt, max_tokens=20), prompts))
    assert replies == [text_model.generate(prompt, max_tokens=20) for prompt in prompts]


def test_a_raw_prompt_that_mentions_the_tag_does_not_open_a_block(text_model):
    assert (
        saying(text_model, "Paris").generate("Tags:\n<think> is one.\nThe city is", raw=True, max_tokens=5).text
        == "Paris"
    )


def test_a_reply_that_fills_cache_memory_is_cut_off_and_kept(checkpoint, text_model):
    reply = zoo.load(checkpoint("qwen3"), device="cpu", cache_memory="40kB").generate(random_ids(40), ignore_eos=True)
    assert reply == text_model.generate(random_ids(40), max_tokens=9, ignore_eos=True)


@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_logprobs_are_the_models_own_whatever_the_sampling(text_model, speculate):
    prompt = random_ids(6).tolist() * 3
    options = {"max_tokens": 12, "temperature": 0.3, "presence_penalty": 1, "seed": 0, "speculate": speculate}
    pieces = list(text_model.stream(prompt, logprobs=3, **options))
    reply = pieces[-1].reply
    exact = text_model(torch.tensor([prompt + reply.tokens[:-1]])).logits[0, 17:, :TOKENS].log_softmax(1)
    assert reply.logprobs == pytest.approx(exact[range(len(exact)), reply.tokens].tolist(), abs=1e-4)
    assert [list(top) for top in reply.top_logprobs] == exact.topk(3).indices.tolist()
    assert [(piece.token, piece.logprob) for piece in pieces] == list(zip(reply.tokens, reply.logprobs, strict=True))
    assert text_model.generate(prompt, logprobs=True, **options).top_logprobs == [{}] * len(exact)
    assert text_model.generate(prompt, logprobs=False, **options).logprobs is None


def test_a_program_can_end_with_a_stream_unfinished(checkpoint):
    program = "import sys, zoo; s = zoo.load(sys.argv[1]).stream([1] * 20, ignore_eos=True); next(s); next(s)"
    run = subprocess.run([sys.executable, "-c", program, checkpoint("qwen3")], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize("extreme", [{"top_p": 1e-50}, {"temperature": 1e39, "top_k": 1}])
def test_settings_past_the_range_of_fp32_keep_their_meaning(text_model, extreme):
    options = {"max_tokens": 5, "temperature": 1} | extreme
    assert text_model.generate("Hi", **options) == text_model.generate("Hi", max_tokens=5, temperature=0)
