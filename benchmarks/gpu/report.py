"""Check and time every Triton kernel and two whole models on this GPU, and write one report.

It needs no network and no weights, and zoo need not be installed. Each section runs in a process of its own with a time
limit, so one that crashes or hangs leaves the others whole. The exit status is 1 if anything failed.
"""

import importlib.metadata
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

# Each section's share of the time. Time that a section does not use goes to the later ones.
SECTIONS = {"errors": 1.5, "times": 2.5, "Qwen3-VL-4B": 1.7, "Qwen3.5-35B-A3B": 2.3}


def _section_lines(section: str, toy: bool) -> Iterator[str]:
    import torch

    if not torch.cuda.is_available():
        if not toy:
            raise click.ClickException("there is no GPU; --toy runs the report in Triton's interpreter")
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported, which happens below.
    from benchmarks.gpu import kernels, models
    from benchmarks.gpu.timing import Bench

    yield f"On {torch.cuda.get_device_name() if torch.cuda.is_available() else 'the interpreter'}.\n"
    bench = Bench(toy)
    kernel_sections = {"errors": kernels.errors, "times": kernels.times, "sweep": kernels.sweep}
    yield from kernel_sections[section](bench) if section in kernel_sections else models.whole_model(bench, section)


def _run_section(section: str, toy: bool, seconds: float) -> str:
    """The section's text, from a child process that is killed after `seconds`. A failure is noted in the text."""
    command = [sys.executable, "-m", "benchmarks", "gpu", f"--child={section}", *["--toy"] * toy]
    # Tuning compiles four times as much, which only a sweep has the time for.
    tunes = "1" if section == "sweep" else os.environ.get("ZOO_TUNE", "0")
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "ZOO_TUNE": tunes}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment, process_group=0
    ) as child:
        try:
            text, log = child.communicate(timeout=seconds)
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
            os.killpg(child.pid, signal.SIGKILL)  # The whole group, since a section may have worker processes.
            if isinstance(reason, KeyboardInterrupt):
                raise
            text = child.communicate()[0]
            return f"{text}\nFAILED to finish in {seconds:.0f} s; compiled kernels are kept for a next run.\n"
    return text + (f"\nFAILED:\n\n```\n{log[-2000:].strip()}\n```\n" if child.returncode else "")


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


@click.command()
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="gpu-report.md", show_default=True)
@click.option("--only", multiple=True, type=click.Choice(list(SECTIONS)), help="Run this section. Repeatable.")
@click.option("--sweep", is_flag=True, help="Time every candidate tile of every kernel instead.")
@click.option("--seconds", type=click.FloatRange(1), help="For all sections.  [default: 460, or an hour to sweep]")
@click.option("--toy", is_flag=True, help="Tiny sizes, to test the report itself.")
@click.option("--child", hidden=True)
def main(out: Path, only: tuple[str, ...], sweep: bool, seconds: float | None, toy: bool, child: str | None) -> None:
    """Write a report on this GPU. It needs no network and no weights. The exit status is 1 if anything failed."""
    if child:
        for line in _section_lines(child, toy):
            print(line, flush=True)
        return
    shares = {"sweep": 1.0} if sweep else {name: SECTIONS[name] for name in only or SECTIONS}
    deadline = time.monotonic() + (seconds or (3600 if sweep or toy else 460))
    report = (
        f"# zoo on a GPU\n\n{', '.join(map(_version, ('torch', 'triton', 'transformers', 'flash-linear-attention')))}\n"
    )
    for section in list(shares):
        section_seconds = (deadline - time.monotonic()) * shares[section] / sum(shares.values())
        del shares[section]
        click.echo(part := f"\n## {section}\n\n{_run_section(section, toy, section_seconds)}")
        out.write_text(report := report + part, "utf-8")
    sys.exit("FAILED" in report)
