import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tests.interrupts import interrupted, places
from zoo import kernels
from zoo.kernels.compare import relative_error
from zoo.kernels.cpu import threads

X, WEIGHT = torch.randn(70, 64), torch.randn(900, 64).bfloat16()
EXPECTED = X @ WEIGHT.float().T


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def error(_=None):
    return relative_error(kernels.project(X, [WEIGHT])[0], EXPECTED)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("openmp", [True, False])
def test_any_thread_count_works_and_is_left_as_it_was(monkeypatch, count, openmp):
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_team", lambda: None)
    torch.set_num_threads(count)
    assert error() < 1e-5
    assert torch.get_num_threads() == count


def test_wherever_an_interrupt_comes_the_python_team_has_finished_when_it_is_raised():
    caller, busy = threading.get_ident(), []

    def work(_):
        if threading.get_ident() != caller:
            busy.append(True)
            time.sleep(0.02)
            busy.pop()

    run = partial(threads._run_on_python_team, work, None, 2)
    run()
    for place in places(run, "cpu/threads"):
        assert interrupted(run, place)
        time.sleep(0.005)
        assert not busy


def test_kernels_can_be_called_from_several_threads_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(error, range(40))) < 1e-5


def test_a_forked_child_runs_kernels_after_its_parent_did():
    def child():
        torch.use_deterministic_algorithms(False)  # Filling the output would be one of PyTorch's own parallel loops.
        sys.exit(0 if abs(kernels.project(X, [WEIGHT])[0].numpy() - EXPECTED.numpy()).max() < 1e-3 else 1)

    error()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
