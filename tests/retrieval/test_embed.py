"""`embed` against Qwen's recipes in transformers, and against sentence-transformers on the same folder."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from click.testing import CliRunner
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

import zoo
from tests import clips, tiny
from tests.decord import serve_decord
from tests.retrieval import recipes
from tests.retrieval.folders import END, TEXTS, add_published_pipeline, edit_tokenizer, write_json
from tests.tiny import assert_equal, picture
from zoo.cli import main


@pytest.fixture
def text_folder(copy_of):
    return edit_tokenizer(copy_of("qwen3"), appends_end=True).folder


@pytest.fixture
def vision_folder(copy_of):
    return (
        edit_tokenizer(copy_of("qwen3_vl"), appends_end=True)
        .edit(section="text_config", max_position_embeddings=9000)
        .folder
    )


def encode(folder, inputs, **options):
    peer = SentenceTransformer(str(folder), device="cpu")
    return F.normalize(peer.encode(inputs, convert_to_tensor=True, **options))


def test_texts_follow_the_published_recipe(text_folder):
    model, peer = zoo.load(text_folder, device="cpu"), tiny.load_oracle(text_folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_folder)
    assert tokenizer("a").input_ids[-1] == tiny.ID[END] != tokenizer.eos_token_id
    documents = recipes.embed_texts(peer, tokenizer, TEXTS)
    assert_equal(model.embed(iter(TEXTS), batch_tokens=30), documents)
    assert_equal(model.embed(TEXTS[0], dimensions=16), F.normalize(documents[:1, :16]))
    assert_equal(model.embed(TEXTS, max_length=9), recipes.embed_texts(peer, tokenizer, TEXTS, 9))
    for task, options in (("Find it", {"instruction": "Find it"}), (recipes.TASK, {"prompt_name": "query"})):
        queries = [f"Instruct: {task}\nQuery:{text}" for text in TEXTS]
        assert_equal(model.embed(TEXTS, **options), recipes.embed_texts(peer, tokenizer, queries))
    assert model.embed([], dimensions=8).shape == (0, 8)
    with pytest.warns(UserWarning, match="usual limit of 1,024"):
        assert_equal(model.embed("ab" * 600), recipes.embed_texts(peer, tokenizer, ["ab" * 600], 1024))


@pytest.mark.filterwarnings("ignore:a video's frames have no timing")
def test_images_and_video_follow_the_published_recipe(vision_folder, tmp_path, monkeypatch):
    serve_decord(monkeypatch)
    clips.write(clip := str(tmp_path / "clip.mp4"), 30, rate=5, size=(16, 24))
    items = [
        {"text": "A cat", "image": picture(24, 40)},
        {"image": picture(5, 7)},
        {"image": picture(400, 380)},
        {"text": "Both", "image": picture(16, 16), "video": clip},
        {"video": [picture(19, 27, seed) for seed in range(70)]},
        {"text": "Only text"},
        {},
    ]
    model, peer = zoo.load(vision_folder, device="cpu"), tiny.load_oracle(vision_folder)
    processor = transformers.AutoProcessor.from_pretrained(vision_folder)
    assert_equal(model.embed(items), torch.cat([recipes.embed_item(peer, processor, item) for item in items]))
    for given, sentence in ((" Find it ", "Find it."), ("哪一个？", "哪一个？")):  # noqa: RUF001
        assert_equal(model.embed(items[0], given), recipes.embed_item(peer, processor, items[0], sentence))
    long = {"image": picture(16, 16), "text": TEXTS[2]}
    assert_equal(model.embed(long, max_length=80), recipes.embed_item(peer, processor, long, max_length=80))
    with pytest.raises(zoo.InputError, match=r"input 1: its images and videos take 15 tokens.*raise max_length"):
        model.embed(["Fine", items[0]], max_length=55)


@pytest.mark.parametrize("pooling", [{}, {"pooling_mode_mean_tokens": True, "include_prompt": False}])
def test_the_published_sentence_transformers_files_are_honoured_and_saved(text_folder, tmp_path, pooling):
    add_published_pipeline(text_folder, **pooling)
    write_json(text_folder / "sentence_bert_config.json", {"max_seq_length": 60, "do_lower_case": False})
    zoo.load(text_folder, device="cpu").save(tmp_path / "saved")
    model = zoo.load(tmp_path / "saved", device="cpu")
    with pytest.warns(UserWarning, match="usual limit of 60"):
        documents, queries = model.embed(TEXTS), model.embed(TEXTS, prompt_name="query")
    assert_equal(documents, encode(text_folder, TEXTS))
    assert_equal(queries, encode(tmp_path / "saved", TEXTS, prompt_name="query"))
    assert torch.equal(model.embed(TEXTS, "Find it", max_length=60), queries)


@pytest.mark.parametrize("has_template", [False, True])
def test_every_pooling_mode_in_a_folder_that_sentence_transformers_wrote(text_folder, tmp_path, has_template):
    if not has_template:
        tiny.Copy(text_folder, text_folder := tmp_path / "plain").edit("tokenizer_config.json", chat_template=None)
    modules = [
        Transformer(str(text_folder), max_seq_length=70),
        Pooling(48, Pooling.POOLING_MODES, include_prompt=False),
    ]
    options = {"prompts": {"topic": "Topic: "}, "default_prompt_name": "topic", "truncate_dim": 280}
    SentenceTransformer(modules=modules, device="cpu", **options).save(
        saved := str(tmp_path / "saved"), create_model_card=False
    )
    model = zoo.load(saved, device="cpu")
    with pytest.warns(UserWarning, match="usual limit of 70"):
        assert_equal(model.embed(TEXTS), encode(saved, TEXTS))
    assert_equal(model.embed("A", prompt_name="document"), encode(saved, ["A"], prompt_name="document"))


def test_a_vision_model_that_sentence_transformers_wrote(vision_folder, tmp_path):
    transformer = Transformer(str(vision_folder), processing_kwargs={"chat_template": {"add_generation_prompt": True}})
    options = {"prompts": {"default": "Represent it."}, "default_prompt_name": "default"}
    peer = SentenceTransformer(modules=[transformer, Pooling(48, "lasttoken")], device="cpu", **options)
    peer.save(saved := str(tmp_path / "saved"), create_model_card=False)
    model = zoo.load(saved, device="cpu")
    image = picture(24, 40)
    for item in ("A cat", image, {"text": "A cat", "image": image}, {"image": image, "text": "A cat"}):
        assert_equal(model.embed(item), encode(saved, [item]))
    assert_equal(model.embed("A cat", "Find it"), encode(saved, ["A cat"], prompt="Find it"))
    cut = encode(saved, [TEXTS[2]], processing_kwargs={"text": {"max_length": 60}})
    assert_equal(model.embed(TEXTS[2], max_length=60), cut)
    assert torch.equal(model.embed(image, recipe="qwen"), zoo.load(vision_folder, device="cpu").embed(image))


def test_sentence_transformers_files_come_from_the_hub(text_folder, hub):
    hub.repositories["a/b"] = add_published_pipeline(text_folder, pooling_mode_mean_tokens=True)
    assert_equal(zoo.load("a/b", device="cpu").embed(TEXTS), encode(text_folder, TEXTS))


def test_a_module_that_zoo_lacks_is_refused_by_name_and_stops_nothing_else(text_folder, tmp_path):
    peer = SentenceTransformer(modules=[Transformer(str(text_folder)), Pooling(48), Dense(48, 8)], device="cpu")
    peer.save(saved := str(tmp_path / "saved"), create_model_card=False)
    model = zoo.load(saved, device="cpu")
    with pytest.raises(zoo.UnsupportedError, match=r"modules\.json has the module .*Dense"):
        model.embed("A")
    assert model.features("A")["final"].shape == (1, 48)
    with pytest.warns(UserWarning, match=r"may be incomplete for sentence-transformers.*Dense"):
        model.save(tmp_path / "again")


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling mode 'median'"),
        ("1_Pooling/config.json", {"pooling_mode_attention": True}, "sets pooling_mode_attention"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "sets do_lower_case"),
        ("sentence_bert_config.json", {"processing_kwargs": {"image": {"max_pixels": 9}}}, "sets image"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "describes a SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "gone"}, "default_prompt_name"),
        ("modules.json", {}, "JSON list"),
    ],
)
def test_settings_that_zoo_lacks_are_refused_by_name(text_folder, file, contents, message):
    write_json(add_published_pipeline(text_folder) / file, contents)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(text_folder, device="cpu").embed("A")


def test_bad_arguments_are_explained(text_model):
    for inputs, options, message in (
        (["A", None], {}, "input 1: expected a text"),
        ({"txt": "A"}, {}, "no key 'txt'"),
        ({"text": 3}, {}, "needs a string"),
        ({"text": "A", "fps": 2}, {}, "fps goes with a video"),
        (picture(8, 8), {}, "only text"),
        ("", {}, "empty"),
        ("A", {"dimensions": 49}, "from 1 to the model's 48"),
        ("A", {"max_length": 2000}, "context of 1,024"),
        ("A", {"instruction": 3}, "must be a string"),
        ("A", {"prompt_name": "qury"}, "there are query, document"),
        ("A", {"prompt_name": "query", "instruction": "B"}, "give one of them"),
        ("A", {"recipe": "mine"}, "recipe must be"),
    ):
        with pytest.raises(zoo.InputError, match=message):
            text_model.embed(inputs, **options)


def test_embeddings_have_transformers_gradients(text_folder):
    model, peer = zoo.load(text_folder, device="cpu").requires_grad_(), tiny.load_oracle(text_folder).requires_grad_()
    theirs = recipes.embed_texts(peer, transformers.AutoTokenizer.from_pretrained(text_folder), TEXTS)
    ours = model.embed(TEXTS)
    tiny.assert_same_gradients(
        tiny.gradients(model.network, (ours @ ours[0]).sum()), tiny.gradients(peer, (theirs @ theirs[0]).sum())
    )


def features(folder, rows, out, *flags):
    (manifest := out.with_suffix(".jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = ["features", folder, manifest, "--out", out, "--device=cpu", *flags]
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.mark.filterwarnings("ignore:a video's frames have no timing")
def test_zoo_features_stores_embeddings_and_resumes_only_with_the_same_settings(vision_folder, tmp_path):
    picture(16, 24).save(image := tmp_path / "a.png")
    rows = [
        {"id": "text", "text": "A cat"},
        {"id": "image", "text": "This", "images": ["a.png"], "system": "Name it"},
        {"id": "frames", "video": ["a.png"] * 2},
    ]
    out, flags = tmp_path / "out", ["--embed", "--instruction=Find it", "--dimensions=16"]
    assert features(vision_folder, rows[:1], out, *flags).exit_code == 0
    assert "1 of them from before" in features(vision_folder, rows, out, *flags).output
    inputs = ["A cat", {"text": "This", "image": image, "instruction": "Name it"}, {"video": [image] * 2}]
    assert_equal(
        zoo.read_features(out).layer("final"), zoo.load(vision_folder, device="cpu").embed(inputs, "Find it", 16)
    )
    for others, message in (
        ([], "was made with embedding="),
        (["--embed"], "Find it"),
        (["--embed", "--pool=mean"], "--pool cannot go with --embed"),
        (["--dimensions=8"], "--dimensions needs --embed"),
    ):
        assert message in features(vision_folder, rows, out, *others).output


def test_sentence_transformers_files_count_for_stored_embeddings_and_not_for_hidden_states(text_folder, tmp_path):
    rows = [{"id": 1, "text": "A cat"}]
    features(text_folder, rows, tmp_path / "states")
    features(text_folder, rows, tmp_path / "embeddings", "--embed")
    add_published_pipeline(text_folder)
    assert "1 of them from before" in features(text_folder, rows, tmp_path / "states").output
    assert "embedding" not in zoo.read_features(tmp_path / "states").settings
    assert "use the same settings" in features(text_folder, rows, tmp_path / "embeddings", "--embed").output


@pytest.mark.parametrize("file", ["modules.json", "1_Pooling/config.json", "config_sentence_transformers.json"])
@pytest.mark.parametrize("is_link", [True, False])
def test_a_dangling_link_or_a_pointer_among_those_files_stops_only_embedding(text_folder, tmp_path, file, is_link):
    (path := add_published_pipeline(text_folder) / file).unlink()
    if is_link:
        path.symlink_to(tmp_path / "gone")
    else:
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
    model = zoo.load(text_folder, device="cpu")
    assert model.features("A")["final"].shape == model.embed("A", recipe="qwen").shape
    with pytest.raises(zoo.CheckpointError, match=file):
        model.embed("A")
    with pytest.warns(UserWarning, match="may be incomplete for sentence-transformers"):
        model.save(tmp_path / "again")
