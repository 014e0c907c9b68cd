"""Run the cases of `zoo check` in bf16 with an H100's tiles, on ttsem, which executes Triton's IR on the CPU.

It stops at a load or store outside a tensor, and at two programs that touch one address if either writes it.
`python -m tests.gpu.sanitize` runs this in an environment that has ttsem.
"""

import sys

import click
import torch
from ttsem import sanitize

from zoo.kernels import Segments, States
from zoo.kernels.cases import cases, packed_cases
from zoo.kernels.compare import TOLERANCE
from zoo.kernels.fusion_cases import fusion_cases
from zoo.kernels.gpu import launch, tuning
from zoo.kernels.ops.causal_conv.gpu import causal_conv

SETTING = "triton", torch.device("cpu"), torch.bfloat16, torch.bfloat16


class Launcher(launch.Launcher):
    def serves(self, device):
        return True

    def card(self, device):
        return launch.Card("H100", 90, 227 * 1024, 132)

    def launch(self, kernel, grid, *arguments, **constants):
        kernel[grid](*arguments, **constants)


def fault_when_writing(slots):
    """What ttsem finds when two sequences write their convolution's state to these of four slots."""
    x, taps, pool = torch.randn(2, 64).bfloat16(), torch.randn(64, 1, 4).bfloat16(), torch.zeros(4, 3, 64).bfloat16()
    read, write = torch.tensor([[0, 1], slots], dtype=torch.int32)
    try:
        causal_conv(x, taps, Segments.of([1, 1]), states=States(pool, pool, read, write))
    except sanitize.KernelFault as error:
        return error.fault.kind
    return "no fault"


def sample(every_case):
    """The last forward and the last backward case of each op, and the first of each kind of decoding."""
    last = {(case.op, case.backward): case for case in every_case}
    first = {case.op: case for case in reversed(every_case) if "project" in case.op or "experts" in case.op}
    chosen = [*last.values(), *first.values()]
    return [case for case in every_case if any(case is other for other in chosen)]


def verdict(case, session):
    unchecked = session.races_unchecked
    try:
        error = case.error(*SETTING)
    except (sanitize.KernelFault, sanitize.Unjudged) as fault:
        return f"FAILED: {fault}"
    if session.races_unchecked > unchecked:
        return "FAILED: too large to be checked for races"
    return f"{error:.1e} {'ok' if error <= TOLERANCE[torch.bfloat16] else 'FAILED'}"


@click.command()
@click.option("--sample", "only_a_sample", is_flag=True, help="Run a few cases of each op.")
@click.option("--all-tiles", is_flag=True, help="Run every candidate of tuning, and not only the first guesses.")
@click.option("--only", default="", help="Run the cases whose line begins with this, such as `project: 1 x`.")
def main(only_a_sample, all_tiles, only):
    launch.launcher = Launcher()
    torch.use_deterministic_algorithms(True)  # So `torch.empty` is full of NaN.
    every_case = [*cases(), *fusion_cases(float8=True), *(() if only_a_sample else packed_cases())]
    chosen = [case for case in every_case if f"{case.op}: {case.label}".startswith(only)]
    lines = []

    def report(line):
        lines.append(line)
        print(line, flush=True)

    with sanitize.session(cc=90, cuda_is_cpu=False) as session:
        for name, slots, expected in ("race", [2, 2], "race"), ("overrun", [2, 4], "oob_write"):
            is_caught = fault_when_writing(slots) == expected and fault_when_writing([2, 3]) == "no fault"
            report(f"a planted {name}: {'caught' if is_caught else 'FAILED to be caught'}")
        for case in sample(chosen) if only_a_sample else chosen:
            for _ in tuning.each_candidate(None if all_tiles else 1):
                report(f"{case.op}: {case.label}: {verdict(case, session)}")
    print(f"{session.launches} launches")
    sys.exit(any("FAILED" in line for line in lines))


if __name__ == "__main__":
    main()
