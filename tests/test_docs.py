"""The manual is run as it is written. A page's Python blocks run in order, with `torch`, `zoo` and `model` given."""

import contextlib
import re
import shlex
import textwrap
from pathlib import Path
from unittest import mock

import click
import pytest
import torch

import zoo
from tests import clips, fp8, tiny
from tests.retrieval.folders import edit_tokenizer
from tests.server import running
from zoo.cli import main
from zoo.hub.names import short_names
from zoo.memory.meters import ProcessMeter
from zoo.models.config.family import FAMILIES
from zoo.sampling import settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_TORCHRUN = "devices.md"  # tests/distributed runs its Python.
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
SHELLS = ("sh", "bash", "shell")
SERVER = "http://127.0.0.1:8000/v1"
DEPTH = 12  # The examples ask for layer 11.
DEEP = {"Qwen3-1.7B": "qwen3", "Qwen3-VL-4B": "qwen3_vl"}
SHALLOW = {"Qwen3-0.6B": "qwen3", "SmolLM2-135M": "llama", "Qwen3.5-0.8B": "qwen3_5", "Qwen3.5-35B-A3B": "qwen3_5_moe"}
SHALLOW |= {"Qwen3.8-Flash-Next": "qwen4_exp"}
RETRIEVAL = {"Qwen3-Embedding-0.6B": "qwen3", "Qwen3-Reranker-0.6B": "qwen3", "Qwen3-VL-Embedding-2B": "qwen3_vl"}


def blocks(page, *languages):
    """Each with as many blank lines before it as give tracebacks the page's own line numbers."""
    text = page.read_text()
    found = (block for block in FENCE.finditer(text) if block[2] in languages)
    return ["\n" * text.count("\n", 0, block.start(3)) + textwrap.dedent(block[3]) for block in found]


def prose(page):
    return FENCE.sub("", page.read_text())


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


@pytest.fixture(scope="module")
def weights(tmp_path_factory, checkpoint):
    """A tiny checkpoint under the hub id of each model that the examples name."""
    root = tmp_path_factory.mktemp("weights")
    folders = {name: checkpoint(family) for name, family in SHALLOW.items()}
    folders["Qwen3.5-35B-A3B-FP8"] = fp8.write("qwen3_5_moe", tmp_path_factory.mktemp("fp8"))[0].folder
    for name, family in DEEP.items():
        text = tiny.CONFIGS[family].get("text_config")
        deeper = {"text_config": text | {"num_hidden_layers": DEPTH}} if text else {"num_hidden_layers": DEPTH}
        folders[name] = tiny.write(family, tmp_path_factory.mktemp(family), **deeper)
    for name, folder in folders.items():
        (tiny.Copy(folder, root / short_names()[name]).folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    for name, family in RETRIEVAL.items():
        edit_tokenizer(tiny.Copy(checkpoint(family), root / short_names()[name]))
    return root


@pytest.fixture
def reader(weights, hub, tmp_path, monkeypatch):
    """A working folder with the files that the examples name. A model that is not among them is not downloaded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ZOO_WEIGHTS", str(weights))
    monkeypatch.setattr(settings, "MAX_TOKENS", 8)  # Random weights do not stop talking.
    monkeypatch.setattr(ProcessMeter, "_read", lambda self: (0, 0))  # What other tests left is not an example's memory.
    for owner in weights.iterdir():  # transformers takes a hub id for a path, if there is one.
        Path(owner.name).symlink_to(owner)
    for name in ("cat.jpg", "before.png", "after.png", *(f"{index}.jpg" for index in range(4)), "a.jpg", "b.jpg"):
        tiny.picture(16, 24).save(name)
    Path("clips").mkdir()
    for name in ("clip.mp4", "clips/17.mp4"):
        clips.write(name, 16, size=(16, 16))
    tiny.Copy(weights / short_names()["Qwen3-0.6B"], Path("path/to/checkpoint"))
    policy = tiny.Copy(weights / short_names()["Qwen3-1.7B"], Path("policy"))
    policy.store({f"model.backbone.lm.{name}": tensor for name, tensor in policy.tensors().items()})
    (policy.folder / "config.json").unlink()


@contextlib.contextmanager
def setting_of(page, model):
    """What a page's prose has the reader do before its Python. Yields the address of a server, if that is one."""
    with contextlib.ExitStack() as stack:
        if page.name == "features.md":
            Path("clips.csv").write_text(blocks(page, "csv")[0].lstrip())
            for words in commands(page):
                main(words, standalone_mode=False)
        if page.name == "adding-a-model.md":
            for table in (FAMILIES, tiny.CONFIGS):
                stack.enter_context(mock.patch.dict(table))
        yield stack.enter_context(running.thread(model)) if page.name == "serving.md" else SERVER


@each(page for page in PAGES if blocks(page, "python") and page.name != NEEDS_TORCHRUN)
def test_the_python_of_a_page_runs(page, reader, hub):
    sources = blocks(page, "python")
    assert not re.search("https?://", "".join(sources).replace(SERVER, "")), "an example must not reach the network"
    names = {"__name__": "example", "torch": torch, "zoo": zoo, "model": zoo.load("Qwen3-VL-4B")}
    with setting_of(page, names["model"]) as server:
        for source in sources:
            exec(compile(source.replace(SERVER, server), page, "exec"), names)
    assert hub.requests == []


def commands(page):
    """The arguments of each `zoo` in a shell block, also behind a launcher or a pipe. `scripts/run` is one too."""
    for line in "".join(blocks(page, *SHELLS)).replace("\\\n", " ").splitlines():
        words = shlex.split(re.sub(r"^scripts/run ", "zoo generate ", line), comments=True)
        if "zoo" in words and "--model" not in words[: words.index("zoo")]:  # That is the harness's name for it.
            words = words[words.index("zoo") + 1 :]
            yield words[: next((i for i, word in enumerate(words) if word in ("|", ">", "2>", "&", "&&")), None)]


@each(page for page in PAGES if any(commands(page)))
def test_the_commands_of_a_page_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, *arguments in commands(page):
        assert name in main.commands
        main.commands[name].make_context(name, arguments, click.Context(main, **main.context_settings)).close()


def test_the_table_of_commands_has_every_command():
    assert set(re.findall(r"^\| `zoo (\w+)", prose(ROOT / "docs/command.md"), re.MULTILINE)) == set(main.commands)


@each(PAGES)
def test_the_commands_and_flags_in_the_text_exist(page):
    text = prose(page)
    flags = {
        flag for own in main.commands.values() for option in own.params for flag in option.opts + option.secondary_opts
    }
    programs = [*ROOT.glob("scripts/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    flags |= set(re.findall(r'"(--[a-z-]+)', "".join(path.read_text() for path in programs)))
    flags |= {"--help", *re.findall(r"--[a-z-]+", "".join([*blocks(page, *SHELLS), main.commands["eval"].epilog]))}
    assert set(re.findall(r"`zoo (\w+)", text)) <= set(main.commands)
    assert set(re.findall(r"`(--[a-z-]+)[` =]", text)) <= flags


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each([*PAGES, ROOT / "weights/README.md"])
def test_links_and_paths_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    for path in re.findall(r"`((?:zoo|tests|scripts|benchmarks|docs)/[\w./-]*)[` ]", prose(page)):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    assert set(re.findall(r"^\| \[.*\]\(docs/(.*?)\)", prose(PAGES[0]), re.MULTILINE)) == {
        own.name for own in PAGES[1:]
    }
