"""The processor that the CPU kernels are compiled for: this one, unless numba's settings name another."""

import functools

import llvmlite.binding as llvm
import numba

NAME: str = numba.config.CPU_NAME or llvm.get_host_cpu_name()
FEATURES: str = numba.config.CPU_FEATURES
if FEATURES is None:
    FEATURES = llvm.get_host_cpu_features().flatten()


@functools.cache
def _target() -> llvm.Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(llvm.get_process_triple())


def new_machine() -> llvm.TargetMachine:
    """A new LLVM target machine. It is not cached, because an execution engine takes ownership of the one it gets."""
    return _target().create_target_machine(NAME, FEATURES, opt=3, jit=True)
