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
    place, chosen = parse_device(device), parse_dtype(dtype, "dtype")
    backend = resolve_backend(kernels, place)
    if backend == "reference":
        raise click.UsageError("The reference is what the kernels are compared with; choose cpu or triton.")
    activations = chosen or default_activations(place, torch.bfloat16)
    weights = chosen or (torch.bfloat16 if backend == "cpu" else activations)
    name = f" ({torch.cuda.get_device_name(place)})" if place.type == "cuda" else ""
    note(f"{backend} kernels on {place}{name}: {weights} weights, {activations} activations")

    limit, failures, every = TOLERANCE[activations], 0, cases()
    header = ("OP", "CASE", "ERROR", "LIMIT", "RESULT")
    widths = column_widths([header, *((case.op, case.label, "0.0e-00", "0.0e-00", "") for case in every)])
    print_row(header, widths)
    for case in every:
        try:
            error = case.error(backend, place, activations, weights)
            shown, result = f"{error:.1e}", "ok" if error <= limit else "FAILED"
        except Exception as fault:  # A kernel that does not compile on this card is a finding, and the rest still run.
            shown, result = "-", f"FAILED: {type(fault).__name__}: {str(fault).strip().rpartition(chr(10))[2]}"
        failures += result != "ok"
        print_row((case.op, case.label, shown, f"{limit:.1e}", result), widths)
    if failures:
        raise click.ClickException(f"{failures} of {len(every)} cases differ from the reference")
