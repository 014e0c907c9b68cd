"""`zoo check`."""

import functools
from collections.abc import Callable

import click
import torch

from zoo.cli.console import note
from zoo.cli.table import column_widths, print_row
from zoo.devices import default_activations, parse_device, parse_dtype
from zoo.kernels.backends import has_float8_units, resolve_backend
from zoo.kernels.cases import cases, packed_cases
from zoo.kernels.compare import TOLERANCE, Case
from zoo.kernels.cpu_cases import cpu_cases
from zoo.kernels.fusion_cases import fusion_cases
from zoo.kernels.published_cases import REPEATS, published_cases
from zoo.parity.replay import replay_equals_eager

Setting = tuple[str, torch.device, torch.dtype, torch.dtype]  # the backend, and where and in what it runs
Verdict = tuple[str, str]  # the error as it is shown, and "ok" or what failed


def run(device: str | None, dtype: str | None, kernels: str, all_tiles: bool) -> None:
    torch_device = parse_device(device)
    torch_dtype = parse_dtype(dtype, "dtype")
    backend = resolve_backend(kernels, torch_device)
    if backend == "reference":
        raise click.UsageError("The reference is what the kernels are compared with; choose cpu or triton.")
    if all_tiles and backend != "triton":
        raise click.UsageError("--all-tiles is for the triton kernels; the others have no tiles to choose among.")
    activations = torch_dtype or default_activations(torch_device, torch.bfloat16)
    weights = torch_dtype or (torch.bfloat16 if backend == "cpu" else activations)
    on_gpu = torch_device.type == "cuda"
    name = f" ({torch.cuda.get_device_name(torch_device)})" if on_gpu else ""
    note(f"{backend} kernels on {torch_device}{name}: {weights} weights, {activations} activations")

    setting = backend, torch_device, activations, weights
    limit = f"{TOLERANCE[activations]:.1e}"
    small = [*cases(), *packed_cases()]
    if backend == "triton":  # FP8 matrix units add less exactly than fp32's limit allows.
        small += fusion_cases(float8=has_float8_units(torch_device) and activations != torch.float32)
    else:
        from zoo.kernels.cpu.instructions import describe_instructions

        note(f"instructions: {describe_instructions()}")
        small += cpu_cases()
    repeated = [*((case, 1) for case in small), *((case, REPEATS) for case in (published_cases() if on_gpu else ()))]
    checks: list[tuple[str, str, str, Callable[[], Verdict]]] = [
        (case.op, case.label, limit, functools.partial(judge, case, setting, repeats, all_tiles or repeats > 1))
        for case, repeats in repeated
    ]
    if on_gpu or backend == "cpu":  # The interpreter's steps are never recorded.
        checks.append(("decode step", "replayed against eager", "same", lambda: _replay(torch_device, activations)))

    header = ("OP", "CASE", "ERROR", "LIMIT", "RESULT")
    widths = column_widths([header, *((op, label, "0.0e-00", "0.0e-00", "") for op, label, _, _ in checks)])
    print_row(header, widths)
    failures = 0
    for op, label, its_limit, check in checks:
        try:
            shown, result = check()
        except Exception as fault:  # A kernel that does not compile on this card is a finding, and the rest still run.
            shown, result = "-", f"FAILED: {type(fault).__name__}: {str(fault).strip().rpartition(chr(10))[2]}"
        failures += result != "ok"
        print_row((op, label, shown, its_limit, result), widths)
    if failures:
        raise click.ClickException(f"{failures} of {len(checks)} cases differ from the reference")


def judge(case: Case, setting: Setting, repeats: int, all_tiles: bool) -> Verdict:
    """The dtypes of `setting` are those of the activations and of the weights. Nothing is tuned."""
    if setting[0] != "triton":
        return _judge_once(case, setting, repeats)
    from zoo.kernels.gpu.tuning import each_candidate

    verdicts = []
    for index in each_candidate(None if all_tiles else 1):
        shown, result = _judge_once(case, setting, repeats)
        verdicts.append((shown, result if result == "ok" or not all_tiles else f"{result}, with candidate {index + 1}"))
    return max(verdicts, key=lambda verdict: (verdict[1] != "ok", float(verdict[0])))


def _judge_once(case: Case, setting: Setting, repeats: int) -> Verdict:
    error = case.error(*setting)
    if error > TOLERANCE[setting[2]]:
        return f"{error:.1e}", "FAILED"
    return f"{error:.1e}", "ok" if case.is_repeatable(*setting, repeats) else "FAILED: differs from run to run"


def _replay(device: torch.device, dtype: torch.dtype) -> Verdict:
    return "-", "ok" if replay_equals_eager(device, dtype) else "FAILED"
