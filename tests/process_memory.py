"""The peak resident memory of this process or of a command, and the memory that is still free."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

# Linux starts a child's peak at its parent's size, so a command is measured from a small process in between.
_MEASURING_PARENT = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]); "
    "print('', resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, end=''); sys.exit(status)"
)


def read_system_field(file: str, key: str) -> str | None:
    """The value on the first `key: value` line of a file in /proc or /sys, or None if there is no such file or line."""
    lines = Path(file).read_text().splitlines() if Path(file).exists() else []
    return next((line.split(":", 1)[-1].strip() for line in lines if line.startswith(key)), None)


def peak_memory() -> float:
    """This process's peak resident bytes, mapped weights included."""
    if peak := read_system_field("/proc/self/status", "VmHWM"):  # On Linux, getrusage may report the parent's peak.
        return int(peak.split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run_measured(command: Sequence[str]) -> tuple[subprocess.CompletedProcess[str], float]:
    """Run a command on Linux, and return its outcome and its peak resident bytes."""
    run = subprocess.run([sys.executable, "-c", _MEASURING_PARENT, *command], capture_output=True, text=True)
    run.stdout, _, peak_kib = run.stdout.rpartition(" ")
    return run, int(peak_kib) * 1024


def available_memory() -> float:
    """Bytes that this process could still take, or 0 where the system does not say."""
    free = int((read_system_field("/proc/meminfo", "MemAvailable") or "0").split()[0]) * 1024
    limit = read_system_field("/sys/fs/cgroup/memory.max", "")
    return min(free, int(limit)) if limit and limit.isdigit() else free
