"""`zoo tune`, and the same warm-up for the server's start."""

import logging
import math
from typing import Any

from tqdm import tqdm

from zoo.cache.store import is_out_of_memory
from zoo.cli.console import note
from zoo.cli.settings import load_options
from zoo.cli.table import column_widths, print_row
from zoo.kernels.gpu import tuning_switch
from zoo.loading.load import load
from zoo.model import Model


def warm_up(model: Model, speculate: str | None) -> None:
    """Compile, and on a GPU tune, all that generation will need, with a progress bar in place of the log's lines."""
    first, *later = model._warm_up_steps(speculate)
    first()
    logger = logging.getLogger("zoo")
    level, skipped = logger.level, 0
    logger.setLevel(logging.WARNING)
    try:
        for step in tqdm(later, "Compiling and tuning kernels", unit="step", delay=1):
            try:
                step()
            except Exception as error:  # A real load that ran out of memory would go on with smaller steps.
                if not is_out_of_memory(error):
                    raise
                skipped += 1
    finally:
        logger.setLevel(level)
    if skipped:
        note(f"{skipped} of {len(later)} steps of the warm-up did not fit in memory, and were left out.")


def run(source: str, **flags: Any) -> None:
    model = load(source, **load_options(flags))
    warm_up(model, flags["speculate"])
    if not model.network.kernels.runs_triton(model.network.decoder.embed_tokens.activations):
        note("The kernels are compiled. Only Triton's have tiles to choose among, so nothing was timed.")
    elif not tuning_switch.is_on():
        note("The kernels are compiled. Nothing was timed, because ZOO_TUNE=0 or a limit on memory turns tuning off.")
    else:
        _print_winners()


def _print_winners() -> None:
    from zoo.kernels.gpu.tuning import Library, timings

    rows: list[tuple[str, ...]] = [("KERNEL", "SHAPE", "WINNER", "MICROSECONDS", "FIRST GUESS", "LIBRARY")]
    for entry in sorted(timings.values(), key=lambda entry: (entry.kernel, entry.shape)):
        timed = zip(entry.candidates, entry.seconds, strict=True)
        library = next((seconds for candidate, seconds in timed if isinstance(candidate, Library)), None)
        times = map(_microseconds, (entry.seconds[entry.winner], entry.seconds[0], library))
        rows.append((entry.kernel, entry.shape, str(entry.candidates[entry.winner]), *times))
    widths = column_widths(rows)
    for row in rows:
        print_row(row, widths)


def _microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else "did not run" if seconds == math.inf else f"{seconds * 1e6:,.1f}"
