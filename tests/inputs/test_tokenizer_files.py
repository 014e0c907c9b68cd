"""Every set of tokenizer files gives the ids that transformers gives."""

import json
import shutil

import pytest
import transformers

import zoo
from tests.tiny import CONFIGS, CONTROL, TEMPLATE, turn
from zoo.inputs.byte_pairs import BYTE_OF_CHARACTER, byte_pair_definition

CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
# Each way of splitting lets other merges apply: of digits, of spaces, and of a letter with a mark that follows it.
WORDS = ["12", "  ", " a", "कि", "é", ".\n"]
TEXTS = [
    "a  12 a.\nकिकि e\u0301 é",
    "<|im_start|>a<|im_end|><|endoftext|>",
    "x <cite> 7 </cite> <tag>y <pad> <s> <late>",
    "",
]
ADDED = {
    "<|endoftext|>": {"special": True},
    "<|im_start|>": {"special": True},
    "<|im_end|>": {"special": True},
    "<cite>": {"lstrip": True},
    "</cite>": {"special": True, "rstrip": True},
}


def words_and_merges():
    vocabulary, merges = {character: index for index, character in enumerate(sorted(BYTE_OF_CHARACTER))}, []
    for word in WORDS:
        spelling = "".join(CHARACTER_OF_BYTE[byte] for byte in word.encode())
        for end in range(2, len(spelling) + 1):
            vocabulary[spelling[:end]] = len(vocabulary)
            merges.append((spelling[: end - 1], spelling[end - 1]))
    return vocabulary, merges


VOCABULARY, MERGES = words_and_merges()
IDS = {token: index for index, token in enumerate(ADDED, len(VOCABULARY))}
NEXT = len(VOCABULARY) + len(IDS)
DECODER = {str(IDS[token]): {"content": token, "normalized": False, **flags} for token, flags in ADDED.items()}
SEPARATE = {"vocab.json": VOCABULARY, "merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in MERGES)}
WHOLE = {"tokenizer.json": byte_pair_definition(VOCABULARY, MERGES, DECODER)}


def settings(tokenizer_class="Qwen2Tokenizer", **keys):
    return {"tokenizer_config.json": {"tokenizer_class": tokenizer_class, "eos_token": "<|im_end|>", **keys}}


def numbered(more=(), **keys):
    return settings(added_tokens_decoder=DECODER | dict(more), **keys)


SETS = {
    "vocabulary and merges alone": SEPARATE,
    "with settings": SEPARATE | numbered(),
    "the class's fast name": SEPARATE | numbered(tokenizer_class="Qwen2TokenizerFast"),
    "SmolLM2's class": SEPARATE | numbered(tokenizer_class="GPT2Tokenizer"),
    "Qwen3.5's class": WHOLE | numbered(tokenizer_class="Qwen3_5Tokenizer"),
    "a prefix space": SEPARATE | numbered(add_prefix_space=True),
    "BOS and EOS": SEPARATE | numbered(bos_token="<s>", add_bos_token=True, add_eos_token=True),
    "added_tokens.json": SEPARATE | settings() | {"added_tokens.json": IDS},
    "special_tokens_map.json": SEPARATE | settings() | {
        "added_tokens.json": IDS,
        "special_tokens_map.json": {"eos_token": {"content": "<tag>"}, "additional_special_tokens": ["<late>"]},
    },
    "two lists of special tokens": SEPARATE | settings(additional_special_tokens=["<tag>"]) | {
        "special_tokens_map.json": {"additional_special_tokens": ["<late>"]},
    },
    "an outdated special_tokens_map.json": WHOLE | numbered() | {"special_tokens_map.json": {"eos_token": "<tag>"}},
    "tokenizer.json alone": WHOLE,
    "with sorted keys": numbered(add_prefix_space=True) | {
        "tokenizer.json": json.dumps(WHOLE["tokenizer.json"], sort_keys=True),
    },
    "added in the settings": WHOLE | numbered({str(NEXT): {"content": "<tag>"}}),
    "added after a gap": WHOLE | numbered({str(NEXT + 3): {"content": "<tag>"}}),
    "renamed in the settings": WHOLE | numbered({str(IDS["<cite>"]): {"content": "<tag>"}}),
    "added in added_tokens.json": WHOLE | settings() | {"added_tokens.json": {"<tag>": NEXT}},
    "only named": WHOLE | numbered(pad_token={"__type": "AddedToken", "content": "<pad>"}, bos_token="<s>"),
    "only listed": WHOLE | numbered(pad_token="<pad>", additional_special_tokens=["<late>", "<tag>"]),
    "listed as version 5 does": WHOLE | settings(extra_special_tokens=["<late>", "<tag>"]),
    "with names of the model's": WHOLE | settings(extra_special_tokens={"a_token": "<late>"}, b_token="<tag>"),
    "add_bos_token beside tokenizer.json": WHOLE | numbered(bos_token="<s>", add_bos_token=True),
    "a class that splits otherwise": WHOLE | numbered(tokenizer_class="GPT2Tokenizer", add_prefix_space=True),
    "no class of a model": WHOLE | numbered({str(NEXT): {"content": "<tag>"}}, tokenizer_class="TokenizersBackend"),
}  # fmt: skip


def write(folder, files, family="qwen3"):
    for name, value in {"config.json": CONFIGS[family], **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(value if isinstance(value, str) else json.dumps(value), "utf-8")
    return folder


def reader_of(folder):
    return zoo.from_config(folder, device="meta")._reader


def assert_same_ids(folder, texts=TEXTS):
    theirs, reader = transformers.AutoTokenizer.from_pretrained(folder), reader_of(folder)
    for text in texts:
        ids = theirs.encode(text)
        assert reader.vocabulary.encode(text, add_special_tokens=True) == ids
        assert reader.vocabulary.decode(ids, skip_special_tokens=False) == theirs.decode(ids)
    assert reader.eos_ids == (theirs.eos_token_id,)
    assert reader.vocabulary.added_tokens == {i: token.content for i, token in theirs.added_tokens_decoder.items()}


@pytest.mark.parametrize("name", SETS)
def test_each_set_of_files_gives_transformers_ids(tmp_path, name):
    assert_same_ids(write(tmp_path, SETS[name]))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "qwen3_5_text", "qwen3_5_moe_text"])
@pytest.mark.parametrize("named", [{}, numbered()], ids=["no class", "Qwen2's class"])
def test_the_models_type_decides_how_text_is_split_where_it_does_in_transformers(tmp_path, family, named):
    """transformers' class for Qwen3.5 reads only tokenizer.json, so that gives the right ids for the other files."""
    whole = {"tokenizer.json": byte_pair_definition(VOCABULARY, MERGES, {})}
    assert_same_ids(write(tmp_path, whole | named, family))
    expected = reader_of(tmp_path).vocabulary.encode(TEXTS[0])
    (tmp_path / "tokenizer.json").unlink()
    assert reader_of(write(tmp_path, SEPARATE, family)).vocabulary.encode(TEXTS[0]) == expected


@pytest.mark.parametrize("keys", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llamas_class_puts_spaces_where_transformers_does(tmp_path, keys):
    vocabulary = {piece: index for index, piece in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "▁a"])}
    definition = byte_pair_definition(vocabulary, [("▁", "a")], {"1": {"content": "<s>", "special": True}}) | {
        "normalizer": {"type": "Prepend", "prepend": "▁"},
        "pre_tokenizer": None,
        "decoder": None,
    }
    write(tmp_path, {"tokenizer.json": definition} | settings("LlamaTokenizer", eos_token="</s>", **keys), "llama")
    text = "a a<s>a"
    assert reader_of(tmp_path).vocabulary.encode(text) == transformers.AutoTokenizer.from_pretrained(tmp_path).encode(
        text
    )


def test_qwen3s_published_vocabulary_and_merges_give_transformers_ids(metadata, tmp_path):
    source = metadata("Qwen3-0.6B")
    if not (files := source.parent / "tokenizers/qwen3").is_dir():
        pytest.skip("set ZOO_QWEN_METADATA")
    shutil.copytree(files, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    tmp_path.chmod(0o700)
    shutil.copyfile(source / "config.json", tmp_path / "config.json")
    assert_same_ids(tmp_path, [*TEXTS, (files / "ggml-vocab-qwen2.gguf.inp").read_text("utf-8")])


def test_merges_as_an_editor_saves_them_give_the_same_ids(tmp_path):
    expected = reader_of(write(tmp_path, SEPARATE)).vocabulary.encode(TEXTS[0])
    (tmp_path / "merges.txt").write_text(SEPARATE["merges.txt"] + "\n", "utf-8-sig", newline="\r\n")
    assert reader_of(tmp_path).vocabulary.encode(TEXTS[0]) == expected


def test_turns_are_framed_by_control_tokens_although_no_file_flags_them(tmp_path):
    files = SEPARATE | settings(chat_template=TEMPLATE) | {"added_tokens.json": IDS}
    ids = zoo.from_config(write(tmp_path, files), device="meta").processor(" ".join(CONTROL))["input_ids"][0].tolist()
    assert ids.count(IDS["<|im_start|>"]) == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (WHOLE | settings(added_tokens_decoder={"one": {"content": "a"}}), "'one' in place of an id"),
        (WHOLE | settings(additional_special_tokens=[7]), "additional_special_tokens.*7 in place of a token"),
        (WHOLE | settings(chat_template=7), '"chat_template" in'),
        (SEPARATE | settings("BertTokenizer"), "BertTokenizer"),
        (SEPARATE | {"merges.txt": "a b\n"}, r"line 1 of .*merges\.txt"),
        (SEPARATE | {"added_tokens.json": {"<tag>": "last"}}, r"<tag>.*added_tokens\.json"),
        ({"tokenizer.json": {"model": 1}}, r"tokenizer\.json is not a tokenizer"),
        ({"tokenizer.model": "pieces"}, r"no tokenizer\.json.*tokenizer\.model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, files, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.from_config(write(tmp_path, files), device="meta").processor.encode("Hi")


@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates_are_chosen_as_transformers_chooses(tmp_path, as_files):
    named = {name: f"{name}{{{{ messages[0].content }}}}{{{{ tools }}}}" for name in ("default", "tool_use", "rag")}
    theirs = transformers.AutoTokenizer.from_pretrained(write(tmp_path, WHOLE), chat_template=named)
    theirs.save_pretrained(tmp_path, save_jinja_files=as_files)
    processor, chat = zoo.from_config(tmp_path, device="meta").processor, [{"role": "user", "content": "Hi"}]
    for tools, choice in [(None, {}), ([{"name": "f"}], {}), (None, {"chat_template": "rag"})]:
        ids = processor(chat, tools=tools, chat_template_kwargs=choice)["input_ids"][0].tolist()
        assert ids == theirs.apply_chat_template(chat, tools=tools, **choice)["input_ids"]
    with pytest.raises(zoo.InputError, match="no chat template called 'other'"):
        processor([turn("Hi")], chat_template_kwargs={"chat_template": "other"})


@pytest.mark.parametrize("setting", [{"split_special_tokens": True}, {"fast_tokenizer_files": ["tokenizer.4.0.json"]}])
def test_a_setting_that_is_not_applied_is_named(tmp_path, setting):
    with pytest.warns(UserWarning, match=next(iter(setting))):
        zoo.from_config(write(tmp_path, WHOLE | settings(**setting)), device="meta")
