"""The calls that `zoo check` makes of the CPU's kernels alone."""

from collections.abc import Iterator
from functools import partial

from zoo.kernels.cases import run_grouped_project, run_project
from zoo.kernels.compare import REORDERED, Case
from zoo.kernels.format import FORMATS
from zoo.kernels.fusion_cases import sampling_cases
from zoo.kernels.rounding import FOR_ALL_INTEGERS


def rounded_cases() -> Iterator[Case]:
    """Products in integers: whole chunks and a part of one, whole strips and a part of one, and every tile."""
    project = partial(run_project, depth=608, round_for_bits=FOR_ALL_INTEGERS)
    for name in sorted(name for name, format in FORMATS.items() if format.integer_packing):
        for rows in (1, 7):
            yield Case("project", f"{rows} x {name}, rounded", partial(project, rows=rows, widths=(41,), format=name))
    gated = partial(project, rows=150, widths=(40, 40), activation="swiglu", bias=True, residual=True)
    for name in ("q4_k", f"uint4_g128{REORDERED}"):
        yield Case("project", f"150 x {name}, rounded", partial(gated, format=name))
    grouped = partial(run_grouped_project, counts=(3, 0, 140, 1), width=40, depth=512, round_for_bits=FOR_ALL_INTEGERS)
    yield Case("grouped_project", "4 groups of q4_k, rounded", partial(grouped, format="q4_k"))


def cpu_cases() -> list[Case]:
    return [*rounded_cases(), *sampling_cases()]
