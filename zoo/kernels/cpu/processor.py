"""The processor that the CPU kernels are compiled for: this one, unless ZOO_CPU or numba's settings narrow it."""

import functools
import os
from pathlib import Path

import llvmlite.binding as llvm
import numba

from zoo.errors import KernelError

_AVX2 = ("sse2", "avx", "avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512_BF16 = (*_AVX512, "avx512vnni", "avx512bf16")
# The sets that the kernels tell apart, narrowest first: LLVM's name for a processor with no more, and their features.
INSTRUCTION_SETS = {
    "sse2": ("x86-64", ("sse2",)),
    "avx2": ("x86-64-v3", _AVX2),
    "avx-vnni": ("x86-64-v3", (*_AVX2, "avxvnni")),
    "avx512": ("x86-64-v4", _AVX512),
    "avx512-vnni": ("x86-64-v4", (*_AVX512, "avx512vnni")),
    "avx512-bf16": ("x86-64-v4", _AVX512_BF16),
    "amx": ("x86-64-v4", (*_AVX512_BF16, "amx-tile", "amx-bf16")),
    "neon": ("generic", ("neon",)),
    "neon-dot": ("generic", ("neon", "dotprod")),
}


def describe(instruction_set: str) -> tuple[str, str]:
    """LLVM's name and features for a processor that has this set and no more."""
    name, features = INSTRUCTION_SETS[instruction_set]
    return name, ",".join(f"+{feature}" for feature in features)


def _sets_within(features: str) -> list[str]:
    present = set(features.split(","))
    return [name for name in INSTRUCTION_SETS if present.issuperset(describe(name)[1].split(","))]


def _host_features() -> str:
    if llvm.get_process_triple().startswith("arm64-apple"):  # LLVM lists none there, and all of Apple's have these.
        return describe("neon-dot")[1]
    features, listing = llvm.get_host_cpu_features().flatten(), Path("/proc/cpuinfo")
    if "+neon" in features and listing.exists() and b"asimddp" in listing.read_bytes().split():
        return f"{features},+dotprod"  # LLVM does not look for this one.
    return features


def _choose() -> tuple[str, str]:
    features = _host_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
    forced = os.environ.get("ZOO_CPU", "").strip().lower()
    if not forced:
        return numba.config.CPU_NAME or llvm.get_host_cpu_name(), features
    if forced not in _sets_within(features):
        raise KernelError(f"ZOO_CPU is {forced!r}, and this processor can run only {', '.join(_sets_within(features))}")
    return describe(forced)


TRIPLE: str = llvm.get_process_triple()
NAME, FEATURES = _choose()


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


def runnable_sets() -> list[str]:
    """The instruction sets that ZOO_CPU may name, narrowest first."""
    return _sets_within(FEATURES)


@functools.cache
def _target(triple: str) -> llvm.Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(triple)


def new_machine() -> llvm.TargetMachine:
    """A new LLVM target machine. It is not cached, because an execution engine takes ownership of the one it gets."""
    return _target(TRIPLE).create_target_machine(NAME, FEATURES, opt=3, jit=True)
