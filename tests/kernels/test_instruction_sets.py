import json
import os
import subprocess
import sys

import pytest

from zoo.kernels.cpu import processor

# What the products in strips must be made of, and what would show that a narrower set is not narrower.
EXPECTED = {
    "sse2": ({"pmullw", "mulps"}, {"vmulps"}),
    "avx2": ({"vpmaddubsw", "vpmaddwd", "vpshufb", "vfmadd231ps"}, {"vpdpbusd"}),
    "avx-vnni": ({"vpdpbusd", "vfmadd231ps"}, {"vpmaddubsw", "vinserti64x4"}),
    "avx512": ({"vpmaddubsw", "vinserti64x4"}, {"vpdpbusd"}),
    "avx512-bf16": ({"vpdpbusd", "vdpbf16ps"}, {"vpmaddubsw"}),
    "neon": ({"mla", "tbl", "fmla"}, {"sdot"}),
    "neon-dot": ({"sdot", "tbl", "fmla"}, set()),
}


def run(*arguments, **variables):
    return subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_every_kernel_compiles_with_the_intended_instructions_and_is_right_where_it_can_run(name):
    forced = name if name in processor.runnable_sets() else ""
    result = run("-m", "tests.kernels.instruction_set", name, ZOO_CPU=forced)
    assert result.returncode == 0, result.stderr[-3000:]
    instructions, (needed, absent) = set(json.loads(result.stdout)["zoo.kernels.cpu.product._strips"]), EXPECTED[name]
    assert (needed - instructions, absent & instructions) == (set(), set())


def test_the_sets_that_are_not_compiled_add_nothing_of_their_own():
    """The first has the integers of "avx512-bf16" and the floats of "avx512". The tiles of the second are oneDNN's."""
    assert processor.INSTRUCTION_SETS.keys() - EXPECTED.keys() == {"avx512-vnni", "amx"}


def test_a_set_that_the_processor_lacks_is_refused_by_name():
    lacking = next(name for name in reversed(processor.INSTRUCTION_SETS) if name not in processor.runnable_sets())
    result = run("-m", "zoo", "check", "--device=cpu", ZOO_CPU=lacking)
    assert result.returncode == 1
    assert f"ZOO_CPU is {lacking!r}, and this processor can run only {processor.runnable_sets()[0]}" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(("listed", "widest"), [("fp asimd asimddp", "neon-dot"), ("fp asimd", "neon")])
def test_arms_dot_product_is_found_where_llvm_does_not_list_it(monkeypatch, tmp_path, listed, widest):
    (tmp_path / "cpuinfo").write_text(f"Features\t: {listed}\n")
    monkeypatch.setattr(processor, "Path", lambda path: tmp_path / "cpuinfo")
    monkeypatch.setattr(processor.llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(processor.llvm, "get_host_cpu_features", lambda: processor.llvm.FeatureMap(neon=True))
    assert processor._sets_within(processor._host_features())[-1] == widest
