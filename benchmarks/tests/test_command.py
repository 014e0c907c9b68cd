import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import click
import pytest
from click.testing import CliRunner

from benchmarks.__main__ import BENCHMARKS, main

ROOT = Path(__file__).parents[2]
DOCUMENTED = re.findall(r"python -m benchmarks ([a-z][^`#\n]*)", (ROOT / "docs/performance.md").read_text())


def test_the_help_has_one_line_for_each_benchmark_and_imports_none():
    program = (
        "import sys; from benchmarks.__main__ import main; main(['--help'], standalone_mode=False); "
        "print(*sorted(name for name in sys.modules if name.startswith(('benchmarks.', 'torch'))))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    *lines, imported = printed.partition("Benchmarks:\n")[2].splitlines()
    assert [line.split()[0] for line in lines] == list(BENCHMARKS)
    assert imported == "benchmarks.__main__"


def test_the_manual_has_a_command_for_every_benchmark():
    assert {command.split()[0] for command in DOCUMENTED} == set(BENCHMARKS)


@pytest.mark.parametrize("command", DOCUMENTED)
def test_a_command_in_the_manual_parses(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "benchmarks.common.llama_runner", mock.Mock())  # The tests do not build llama.cpp.
    name, *arguments = shlex.split(command)
    for argument in arguments:
        if argument.startswith("weights/"):
            Path(argument).mkdir(parents=True)
    context = click.Context(main)
    main.get_command(context, name).make_context(name, arguments, context).close()


def test_an_unknown_name_is_a_usage_error():
    result = CliRunner().invoke(main, ["common"])
    assert result.exit_code == 2
    assert "No such command" in result.stderr


def test_a_folder_with_no_checkpoint_is_reported_without_a_traceback(tmp_path):
    result = CliRunner().invoke(main, ["bandwidth", str(tmp_path)], catch_exceptions=False)
    assert result.exit_code == 1
    assert "config.json" in result.stderr


def test_a_missing_package_is_reported_with_the_way_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "benchmarks.features", raising=False)
    result = CliRunner().invoke(main, ["features"], catch_exceptions=False)
    assert result.exit_code == 1
    assert "scripts/setup bench" in result.stderr
