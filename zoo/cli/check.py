"""`zoo check`."""

import click
import torch

from zoo.cli.console import note
from zoo.cli.table import column_widths, print_row
from zoo.devices import default_activations, parse_device, parse_dtype
from zoo.kernels.backends import resolve_backend
from zoo.kernels.cases import cases
from zoo.kernels.compare import TOLERANCE


def run(device: str | None, dtype: str | None, kernels: str) -> None:
    torch_device = parse_device(device)
    torch_dtype = parse_dtype(dtype, "dtype")
    backend = resolve_backend(kernels, torch_device)
    if backend == "reference":
        raise click.UsageError("The reference is what the kernels are compared with; choose cpu or triton.")
    activations = torch_dtype or default_activations(torch_device, torch.bfloat16)
    weights = torch_dtype or (torch.bfloat16 if backend == "cpu" else activations)
    name = f" ({torch.cuda.get_device_name(torch_device)})" if torch_device.type == "cuda" else ""
    note(f"{backend} kernels on {torch_device}{name}: {weights} weights, {activations} activations")

    limit = TOLERANCE[activations]
    all_cases = cases()
    failures = 0
    header = ("OP", "CASE", "ERROR", "LIMIT", "RESULT")
    widths = column_widths([header, *((case.op, case.label, "0.0e-00", "0.0e-00", "") for case in all_cases)])
    print_row(header, widths)
    for case in all_cases:
        try:
            error = case.error(backend, torch_device, activations, weights)
            shown, result = f"{error:.1e}", "ok" if error <= limit else "FAILED"
        except Exception as fault:  # A kernel that does not compile on this card is a finding, and the rest still run.
            shown, result = "-", f"FAILED: {type(fault).__name__}: {str(fault).strip().rpartition(chr(10))[2]}"
        failures += result != "ok"
        print_row((case.op, case.label, shown, f"{limit:.1e}", result), widths)
    if failures:
        raise click.ClickException(f"{failures} of {len(all_cases)} cases differ from the reference")
