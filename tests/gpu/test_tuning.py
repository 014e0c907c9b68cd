"""Tuning, with a stand-in for the card's clock."""

import math

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.errors import OutOfResources

import zoo
from tests.gpu.recording import H100, Timer, one_of_each_block, recording, step
from zoo.kernels.gpu import tuning
from zoo.kernels.gpu.launch import Card, Launcher, tensors_among
from zoo.kernels.gpu.tuning import Library

project = zoo.kernels.project.using("triton")


@pytest.fixture(autouse=True)
def untuned(monkeypatch, tmp_path):
    torch.use_deterministic_algorithms(False)
    monkeypatch.delenv("ZOO_TUNE", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "timings", {})


def narrow_tiles_win(launches):
    return launches[0].constants["COLUMNS"] if launches else 1000


def multiply(timer, rows=8):
    """The columns of the tile that the call itself took, or None for the library."""
    with recording(launcher=timer) as launches:
        launches.clear()
        project(empty(rows, 2560), [empty(9728, 2560)])
    return launches[0].constants["COLUMNS"] if launches else None


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def test_the_fastest_candidate_runs_and_a_class_of_shape_is_timed_once():
    timer = Timer(H100, narrow_tiles_win)
    assert multiply(timer) == 16
    timed = len(timer.timed)
    assert [multiply(timer, rows) for rows in (2, 8, 16)] == [16] * 3
    assert len(timer.timed) == timed > 2
    multiply(timer, 32)
    assert len(timer.timed) > timed


def test_the_library_wins_if_it_is_fastest():
    assert multiply(Timer(H100, len)) is None


def test_pytorchs_attention_competes_only_where_it_can_serve():
    def has_library(lengths, parents=None):
        tuning.timings.clear()
        x = empty(sum(lengths), 8, 128)
        with recording(launcher=Timer(H100)):
            zoo.kernels.attention.using("triton")(x, x, x, zoo.kernels.Segments.of(lengths, parents, device="meta"))
        (entry,) = tuning.timings.values()
        return isinstance(entry.candidates[entry.winner], Library)

    assert [has_library([64, 64]), has_library([64, 60]), has_library([64, 64], [None, 0])] == [True, False, False]


def test_the_first_guess_stays_unless_another_is_clearly_faster():
    assert multiply(Timer(H100, lambda launches: 1 + narrow_tiles_win(launches) / 1e4)) == 64


def test_a_new_process_reads_the_times_for_its_card_and_its_source_alone(monkeypatch):
    def timed_anew(card=H100):
        tuning.timings.clear()
        timer = Timer(card, narrow_tiles_win)
        assert multiply(timer) == 16
        return bool(timer.timed)

    assert [timed_anew(), timed_anew(), timed_anew(Card("H200", 90, 227 * 1024, 132))] == [True, False, True]
    monkeypatch.setattr(tuning, "_source_digest", lambda: "edited")
    assert [timed_anew(), timed_anew()] == [True, False]
    monkeypatch.setattr(tuning.triton, "__version__", "99.0")
    assert [timed_anew(), timed_anew()] == [True, False]


@pytest.mark.parametrize("damage", [b"", b'{"64 x', b"[]", b"{}", b"\xff\xfe"])
def test_a_damaged_file_is_timed_again_and_replaced(tmp_path, damage):
    multiply(Timer(H100, narrow_tiles_win))
    (file,) = tmp_path.rglob("zoo-tuning.json")
    whole = file.read_bytes()
    file.write_bytes(damage)
    tuning.timings.clear()
    assert multiply(Timer(H100, narrow_tiles_win)) == 16
    assert file.read_bytes() == whole


@pytest.mark.parametrize("how", ["ZOO_TUNE", "deterministic"])
def test_with_tuning_off_the_first_guess_runs_whatever_was_timed_before(monkeypatch, how):
    timer = Timer(H100, narrow_tiles_win)
    assert multiply(timer) == 16
    timer.timed.clear()
    monkeypatch.setenv("ZOO_TUNE", "0") if how == "ZOO_TUNE" else torch.use_deterministic_algorithms(True)
    assert (multiply(timer), multiply(timer, 32), timer.timed) == (64, 64, [])


def test_a_setting_that_is_not_understood_is_refused(monkeypatch):
    monkeypatch.setenv("ZOO_TUNE", "off")
    with pytest.raises(zoo.InputError, match="ZOO_TUNE must be 0 or 1, not 'off'"):
        multiply(Timer(H100))


def test_nothing_is_timed_during_a_capture_but_later():
    timer = Timer(H100, narrow_tiles_win)
    timer.capturing = True
    assert (multiply(timer), timer.timed) == (64, [])
    timer.capturing = False
    assert multiply(timer) == 16


@pytest.mark.parametrize(
    ("error", "is_kept"),
    [(OutOfResources(2, 1, "shared memory"), True), (torch.OutOfMemoryError(), False), (RuntimeError("ptxas"), False)],
)
def test_a_candidate_that_cannot_run_loses_and_only_a_lasting_reason_is_kept(tmp_path, caplog, error, is_kept):
    def cost(launches):
        if narrow_tiles_win(launches) > 16:
            raise error
        return 1

    timer = Timer(H100, cost)
    assert [multiply(timer), multiply(timer)] == [16, 16]
    (entry,) = tuning.timings.values()
    assert (entry.seconds[0], len(timer.timed)) == (math.inf, len(entry.candidates))
    assert bool(list(tmp_path.rglob("zoo-tuning.json"))) == is_kept == ("is left out of tuning" not in caplog.text)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU, for Triton's interpreter")
def test_timing_writes_to_no_page_and_no_state(checkpoint):
    """The launches that are timed really run, and the others do not. On a card of no size, every kernel is tuned."""
    pytest.importorskip("tests.gpu.interpreter")

    class RunningWhatItTimes(Timer):
        def seconds(self, work, device):
            super().seconds(work, device)
            for own in self.timed[-1]:
                if any(x.untyped_storage().data_ptr() in pools for x in tensors_among(own.arguments)):
                    given_the_cache.add(own.name)
                    Launcher().launch(own.kernel, own.grid, *own.arguments, **own.constants)
            return 1

    model = zoo.load(checkpoint("qwen3_5"), kernels="triton", device="cpu", dtype=torch.float16)
    runner, given_the_cache = model._driver.engine.runner, set()
    work = step(model.network, [1, 1, 40], past=20, runner=runner)
    tensors = [tensor.fill_(7) for store in (runner.pool.pages, runner.pool.states) for tensor in store.tensors]
    pools = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    with pytest.MonkeyPatch.context() as patch, recording(launcher=RunningWhatItTimes(Card("small", 86, 99_000, 1))):
        patch.setattr(tuning, "_PROGRAMS_THAT_MATTER", 0)
        work()
    assert given_the_cache >= {"causal_conv._convolve", "delta_rule._scan", "delta_rule._recur"}
    assert all((tensor == 7).all() for tensor in tensors)


def test_every_kernel_of_a_step_that_streams_weights_keys_or_states_is_tuned(metadata):
    network = one_of_each_block(metadata("Qwen3.5-35B-A3B"))
    with recording(launcher=(timer := Timer(H100))):
        for counts in ([1], [1] * 8, [4096]):
            step(network, counts, past=40)()
    timed = {launch.name for launches in timer.timed for launch in launches}
    assert timed >= {
        "project._project", "experts._expand", "experts._contract", "grouped_project._multiply", "rms_norm._rms_norm",
        "paged_attention._attend_pages", "causal_conv._convolve", "delta_rule._prepare", "delta_rule._scan",
        "delta_rule._recur",
    }  # fmt: skip
