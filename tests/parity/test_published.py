"""Against the small files of the published checkpoints."""

import copy
import dataclasses
import functools
import json
import math
from pathlib import Path

import pytest
import skimage
import torch
import transformers
from PIL import Image

import zoo
from tests import published
from tests.tiny import picture, turn

INDEXED = [
    "Qwen3-1.7B",
    "Qwen3-4B",
    "Qwen3-8B",
    "Qwen3-32B",
    "Qwen3-VL-4B-Instruct",
    "Qwen3-30B-A3B",
    "Qwen3-VL-30B-A3B-Thinking",
]
TABULATED = ["Qwen3.5-0.8B", "Qwen3.5-35B-A3B", "Qwen3.6-35B-A3B"]
UNQUANTISED = [
    *INDEXED,
    "Qwen3-0.6B",
    "Qwen3-4B-Instruct-2507",
    "Qwen3-Embedding-0.6B",
    "Qwen3-VL-2B-Instruct",
    "Qwen3-VL-8B-Instruct",
    "Qwen3-235B-A22B",
    "Qwen3-VL-30B-A3B-Instruct",
    *TABULATED,
    *(f"Qwen3.5-{size}" for size in ("2B", "4B", "9B", "27B", "122B-A10B", "397B-A17B")),
]
PHOTOGRAPHS = Path(skimage.__file__).parent / "data"


def shapes(module):
    return {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}


@pytest.mark.parametrize("name", UNQUANTISED)
def test_configs_build_with_transformers_names_and_shapes(metadata, name):
    config = transformers.AutoConfig.from_pretrained(metadata(name))
    kind = (
        transformers.AutoModelForImageTextToText
        if hasattr(config, "vision_config")
        else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        theirs = kind.from_config(config)
    ours = zoo.models.Config.read(metadata(name))
    if ours.moe:  # As transformers holds them in memory.
        ours = dataclasses.replace(ours, moe=dataclasses.replace(ours.moe, layout="fused"))
    assert shapes(zoo.from_config(ours, device="meta").network) == shapes(theirs)


def test_no_unquantised_config_is_left_out():
    if published.metadata_root() is None:
        pytest.skip("set ZOO_QWEN_METADATA")
    names = {path.parent.name for path in published.metadata_root().glob("*/config.json")}
    assert {name for name in names if not name.endswith("FP8")} <= set(UNQUANTISED)


@pytest.mark.parametrize("name", TABULATED)
def test_parameters_match_the_tensor_table(metadata, name):
    if not (path := metadata(name) / "tensors.derived.json").exists():
        pytest.skip("the tables are not on the hub; set ZOO_QWEN_METADATA")
    table = {key: tuple(entry["shape"]) for key, entry in json.loads(path.read_text()).items()}
    ours = shapes(zoo.from_config(metadata(name), device="meta").network)
    assert ours == {key: shape for key, shape in table.items() if not key.startswith("mtp.")}


@pytest.mark.parametrize("name", INDEXED)
def test_parameters_match_the_published_index(metadata, name):
    index = json.loads((metadata(name) / "model.safetensors.index.json").read_text())
    ours = shapes(zoo.from_config(metadata(name), device="meta").network)
    if name == "Qwen3-1.7B":  # Tied, and ships a copy of the embedding.
        ours["lm_head.weight"] = ours["model.embed_tokens.weight"]
    assert ours.keys() == index["weight_map"].keys()
    assert 2 * sum(map(math.prod, ours.values())) == index["metadata"]["total_size"]


@pytest.fixture(scope="module")
def folders(metadata, tmp_path_factory):
    @functools.cache
    def complete(name):
        folder = tmp_path_factory.mktemp("published")
        published.copy_metadata(metadata(name), folder)
        return folder

    return complete


@pytest.fixture(scope="module")
def ours(folders):
    return functools.cache(lambda name: zoo.from_config(folders(name), device="meta").processor)


@pytest.fixture(scope="module")
def theirs(folders):
    return functools.cache(lambda name: transformers.AutoProcessor.from_pretrained(folders(name)))


def test_the_46_tokenizer_vectors(ours):
    if published.metadata_root() is None:
        pytest.skip("the vectors are not on the hub; set ZOO_QWEN_METADATA")
    vectors = published.metadata_root() / "tokenizers/qwen3/ggml-vocab-qwen2.gguf"
    texts = Path(f"{vectors}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{vectors}.out").read_text().splitlines()]
    assert len(texts) == 46
    assert [ours("Qwen3-0.6B").encode(text) for text in texts] == expected
    assert [ours("Qwen3-0.6B").decode(ids) for ids in expected] == texts


TOOLS = [
    {
        "type": "function",
        "function": {"name": "météo", "description": "<b>rain</b> & 'sun'", "parameters": {"type": "object"}},
    }
]
CALL = {"type": "function", "function": {"name": "météo", "arguments": {"city": "Zürich", "days": 2}}}
CHATS = {
    "one turn": [{"role": "user", "content": "Héllo {{ 1 + 1 }} 🦙\n\n  world "}],
    "history": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "2 + 2?"},
        {"role": "assistant", "content": "4", "reasoning_content": "Add them."},
        {"role": "user", "content": "And 3 + 3?"},
    ],
    "tool round trip": [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "rain"},
    ],
}
TEMPLATES = ["Qwen3-0.6B", "Qwen3-VL-4B-Instruct", "Qwen3-VL-30B-A3B-Thinking", "Qwen3.5-0.8B", "Qwen3.5-35B-A3B"]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
@pytest.mark.parametrize("opening", [True, False])
def test_prompts_render_to_the_same_ids(ours, theirs, name, chat, tools, opening):
    text = theirs(name).apply_chat_template(CHATS[chat], tools=tools, add_generation_prompt=opening, tokenize=False)
    ids = ours(name)(CHATS[chat], tools=tools, add_generation_prompt=opening)["input_ids"]
    assert ids.tolist() == theirs(name)(text=[text])["input_ids"]


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3.5-0.8B", "Qwen3.5-35B-A3B"])
@pytest.mark.parametrize("thinking", [True, False])
def test_the_thinking_switch_renders_to_the_same_ids(ours, theirs, name, thinking):
    chat = CHATS["history"]
    text = theirs(name).apply_chat_template(chat, add_generation_prompt=True, enable_thinking=thinking, tokenize=False)
    assert ours(name)(chat, thinking=thinking)["input_ids"].tolist() == theirs(name)(text=[text])["input_ids"]


@pytest.mark.parametrize(("name", "thinks"), [("Qwen3.5-0.8B", False), ("Qwen3.5-35B-A3B", True)])
@pytest.mark.parametrize("end", [248_044, 248_046])
def test_qwen3_5_stops_at_either_end_token_and_keeps_cut_off_thinking_apart(folders, name, thinks, end):
    config = published.config_of(folders(name), layers=1)
    config["text_config"] |= {"hidden_size": 16, "num_experts": 8}
    config["vision_config"]["out_hidden_size"], config["tie_word_embeddings"] = 16, False
    config["text_config"]["tie_word_embeddings"] = False
    (path := folders(name) / "narrow.json").write_text(json.dumps(config))
    model = zoo.from_config(path, device="cpu", vision=False)
    script = iter([*model.processor.encode("Hm"), end])
    model.network.lm_head.register_forward_hook(
        lambda module, args, out: out.index_fill(1, torch.tensor(next(script)), 1e4)
    )
    reply = model.generate("Hi", max_tokens=9)
    assert (reply.finish_reason, reply.tokens[-1]) == ("stop", end)
    assert (reply.reasoning, reply.text) == (("Hm", "") if thinks else ("", "Hm"))


def test_a_template_that_always_thinks_is_closed_and_one_that_never_does_is_refused(ours):
    processor = ours("Qwen3-VL-30B-A3B-Thinking")
    assert processor.decode(processor("Hi", thinking=False)["input_ids"][0]).endswith(
        "assistant\n<think>\n\n</think>\n\n"
    )
    with pytest.raises(zoo.InputError, match="needs a model that thinks"):
        ours("Qwen3-VL-4B-Instruct")("Hi", thinking=True)


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_api_history_gives_the_ids_of_the_plain_one_and_is_not_changed(ours, name):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "météo", "arguments": '{"city":"Z\\u00fcrich","days":2}'},
    }
    api = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]},
        turn("Wea", "ther?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
    ]
    before, plain = copy.deepcopy(api), [{"role": "system", "content": "Be brief."}, *CHATS["tool round trip"]]
    assert torch.equal(ours(name)(api, tools=TOOLS)["input_ids"], ours(name)(plain, tools=TOOLS)["input_ids"])
    assert api == before


def assert_same_inputs(actual, expected):
    assert actual.keys() == expected.keys()
    for key, tensor in actual.items():
        assert torch.equal(tensor, expected[key]), key


def test_photographs_give_exactly_the_inputs_of_transformers_processor(ours, theirs):
    names = ["astronaut.png", "chelsea.png", "rocket.jpg", "retina.jpg", "camera.png"]
    chats = [[turn(*(PHOTOGRAPHS / name for name in group), "Compare.")] for group in (names[:3], names[3:])]
    processor = theirs("Qwen3-VL-4B-Instruct")
    texts = processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    images = [Image.open(PHOTOGRAPHS / name).convert("RGB") for name in names]
    expected = processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt")
    assert_same_inputs(ours("Qwen3-VL-4B-Instruct")(chats), expected)


@pytest.mark.parametrize(
    ("height", "width", "budget"),
    [
        (1, 1, None),
        (27, 257, None),
        (1, 200, None),
        (48, 80, None),
        (480, 640, 100_000),
        (1000, 333, 262_144),
        (480, 640, 20_000),
    ],
)
def test_odd_sizes_and_budgets_give_exactly_the_pixels_of_transformers(ours, theirs, height, width, budget):
    image = picture(height, width)
    size = {"shortest_edge": min(65_536, budget or 65_536), "longest_edge": budget or 1 << 24}
    expected = theirs("Qwen3-VL-4B-Instruct").image_processor(
        [image], size=size, input_data_format="channels_first", return_tensors="pt"
    )
    inputs = ours("Qwen3-VL-4B-Instruct")(
        [{"role": "user", "content": [{"type": "image", "image": image, "max_pixels": budget}]}]
    )
    assert_same_inputs({key: inputs[key] for key in expected}, expected)
