"""What a family leaves unsaid is refused by name. `test_conformance.py` has the families that say it all."""

import ast
import dataclasses
from pathlib import Path
from unittest import mock

import pytest
import torch

import zoo
from tests import tiny
from tests.models.test_conformance import QWEN2
from tests.outside import streams
from zoo.cli import main
from zoo.models import Branch, Family, Linear, PagedState, Role, SlotState, Split
from zoo.models.config.family import FAMILIES
from zoo.parallel.sharding import require_divisible

CONFIG = {**tiny.TEXT, "model_type": "new"}


@pytest.fixture(autouse=True)
def unregistered_afterwards():
    with mock.patch.dict(FAMILIES):
        yield


def with_part(make_part, **options):
    """A model of Qwen3 with one more part in its first block."""

    class New(zoo.models.Qwen3):
        def __init__(self, config, kernels="auto"):
            super().__init__(config, kernels)
            self.decoder.layers[0].part = make_part(self.kernels)

    zoo.models.register(Family("new", New, "NewForCausalLM", **options))
    return zoo.from_config(CONFIG, device="cpu")


def holding(kind=torch.nn.Module, **attributes):
    module = kind()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def linear(kernels, split=None):
    return Linear(4, 4, kernels, role=Role.OTHER, split=split)


@pytest.mark.parametrize("source", [QWEN2, Path(streams.__file__).read_text()], ids=["the manual's", "streams"])
def test_the_outsiders_use_public_names_only(source):
    nodes = list(ast.walk(ast.parse(source)))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("zoo")]
    assert [node.module for node in imports] == ["zoo.models"]
    assert {alias.name for alias in imports[0].names} <= set(zoo.models.__all__)
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]]


@pytest.mark.parametrize(
    ("make_part", "message"),
    [
        (lambda kernels: torch.nn.Linear(4, 4), "does not declare model.layers.0.part.weight"),
        (lambda kernels: holding(mask=torch.nn.Buffer(torch.ones(4))), "does not declare model.layers.0.part.mask"),
        (lambda kernels: holding(cache=PagedState("keys", 0, (1, 4))), "declares the keys of block 0 2 times"),
    ],
)
def test_what_could_not_be_filled_or_kept_apart_is_refused_at_load(make_part, message):
    with pytest.raises(zoo.UnsupportedError, match=message):
        with_part(make_part)


@pytest.mark.parametrize(
    ("make_part", "message"),
    [
        (linear, "part.weight does not say how it is divided"),
        (lambda kernels: holding(last=SlotState("last", 0, (4,))), "part.last does not say how it is divided"),
        (
            lambda kernels: linear(kernels, Split.by_inputs(4, "channels")),
            "part.weight is divided, and is in no Branch",
        ),
        (
            lambda kernels: holding(Branch, up=linear(kernels, Split.by_outputs(4, "channels"))),
            "part is divided, and none of its projections is split by inputs",
        ),
    ],
)
def test_a_mesh_refuses_what_it_would_get_wrong(make_part, message):
    network = with_part(make_part).network
    with pytest.raises(zoo.UnsupportedError, match=message):
        require_divisible(network, 2)


def test_the_pool_sizes_what_is_declared():
    pooled_keys, last_ids = (
        PagedState("pooled", 0, (1, 8), tokens_per_row=4),
        SlotState("ids", 0, (2,), dtype=torch.int64),
    )
    model = with_part(lambda kernels: holding(pooled_keys=pooled_keys, last_ids=last_ids))
    pool = model._driver.engine.pool
    assert (pool.pages.row_bytes, pool.states.row_bytes) == (4 * (3 * 2 * 2 * 16 * 16 + 4 * 8), 16)


def test_a_family_reads_its_own_keys_and_may_take_over_one_that_zoo_refuses():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        rank: int
        hidden_act: str = "silu"
        layer_ids: tuple[int, ...] = ()

    zoo.models.register(Family("new", zoo.models.Qwen3, "New", settings=Settings, defaults={"rms_norm_eps": 0.5}))
    config = zoo.models.Config.read({**CONFIG, "rank": 3.0, "hidden_act": "gelu", "rms_norm_eps": None})
    assert (config.settings, config.rms_norm_eps) == (Settings(3, "gelu"), 0.5)
    with pytest.raises(zoo.CheckpointError, match='"rank" in the config is missing'):
        zoo.models.Config.read(CONFIG)


def test_its_short_names_and_its_rules_for_tensors_apply(tmp_path, monkeypatch):
    rules = {"short_names": {"Tiny-Streams": "someone/streams"}, "ignored_tensors": (r"probe\.",)}
    zoo.models.register(dataclasses.replace(streams.FAMILY, **rules))
    (tmp_path / "source").mkdir()
    streams.write(tmp_path / "source", tiny.TEXT)
    source, ids = tiny.Copy(tmp_path / "source", tmp_path / "someone/streams"), tiny.random_ids(1, 5)
    expected = zoo.load(source.store(source.tensors() | {"model.probe.weight": torch.ones(2)}))(ids).logits
    source.store({f"policy.{name}": tensor for name, tensor in source.tensors().items()})
    monkeypatch.setenv("ZOO_WEIGHTS", str(tmp_path))
    assert torch.equal(zoo.load("tiny-streams")(ids).logits, expected)


def test_stored_features_have_several_streams_side_by_side(tmp_path):
    zoo.models.register(streams.FAMILY)
    streams.write(tmp_path, tiny.TEXT)
    (tmp_path / "rows.csv").write_text("id,text\na,Hello\n")
    folder, out = tiny.write_input_files(tmp_path), tmp_path / "out"
    main(["features", str(folder), str(tmp_path / "rows.csv"), f"--out={out}", "--layers=1"], standalone_mode=False)
    tiny.assert_equal(zoo.read_features(out)["a"][1], zoo.load(folder).features("Hello", layers=1)[1].flatten())
