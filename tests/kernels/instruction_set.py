"""Compile every CPU kernel for one instruction set: python -m tests.kernels.instruction_set avx2

With ZOO_CPU set to the same name, the kernels also run, and are compared with the reference. It prints, for each
kernel, the instructions in its assembly.
"""

import importlib
import json
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

import llvmlite.binding as llvm
import torch

import zoo
from zoo.kernels.cpu import processor

# One format for each way of unpacking: minima, groups of 16, paired nibbles, single bits, a table and whole bytes.
FORMATS = ("q4_k", "q6_k", "affine4", "q5_0", "iq4_nl", "int8")


def retarget(name):
    """Before any kernel's module is imported, since those read the processor's features."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    processor.TRIPLE = f"{'aarch64' if name.startswith('neon') else 'x86_64'}-unknown-linux-gnu"
    processor.NAME, processor.FEATURES = processor.describe(name)


def watch_compiler(runs):
    """Returns the instructions of each kernel by its name, which fill as the kernels are compiled."""
    from zoo.kernels.cpu import compiler, machine_code, team

    found, address_of, known = defaultdict(set), machine_code.address_of, {}

    def emit(module, machine, name):
        assembly = machine.emit_assembly(module.clone())
        found[name] |= set(re.findall(r"^\t(?:\{\w+\}\s+)?([a-z]\w*)", assembly, re.MULTILINE))

    def optimise_and_note(function, parameters, symbol, optimise=compiler.optimised_module):
        module = optimise(function, parameters, symbol)
        emit(module, processor.new_machine(), f"{function.__module__}.{function.__name__}")
        return module

    def compile_only(function, parameters):
        if (key := (function, tuple(parameters))) not in known:
            known[key] = optimise_and_note(function, parameters, "kernel")
        return 0

    compiler.optimised_module = optimise_and_note
    machine_code._read, machine_code._write = lambda path: None, lambda path, code: None
    machine_code.address_of = address_of if runs else compile_only
    if not runs:
        team.Series.__call__ = lambda self: None
        compile_only(team._work_through, [team.types.CPointer(team.types.int64)])
    return found


def every_kernel():
    from zoo.kernels.cpu.launch import kernel

    root = Path(zoo.__file__).parent
    paths = (
        path
        for pattern in ("cpu/*.py", "ops/*/cpu*.py", "fusions/*_cpu.py")
        for path in root.glob(f"kernels/{pattern}")
    )
    modules = [importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts)) for path in paths]
    functions = (value._function for module in modules for value in vars(module).values() if isinstance(value, kernel))
    return {f"{function.__module__}.{function.__name__}" for function in functions}


def run_cases(runs, every_format):
    from zoo.kernels.cases import cases
    from zoo.kernels.compare import TOLERANCE
    from zoo.kernels.cpu_cases import cpu_cases

    wanted = [case for case in cases() if not re.search("fp8|int8|[07] x int4|backward, int4", case.label)]
    wanted += [case for case in cpu_cases() if "rounded" not in case.label or re.search("|".join(FORMATS), case.label)]
    if every_format:
        wanted = [*cases(), *cpu_cases()]
    in_bfloat16 = [case for case in wanted if case.label in ("150 x SwiGLU", "bidirectional, D 72")]
    for dtype, own in ((torch.float32, wanted), (torch.bfloat16, in_bfloat16)):
        for case in own:
            setting = "cpu", torch.device("cpu"), dtype, torch.bfloat16
            if runs:
                assert case.error(*setting) <= TOLERANCE[dtype], (case.op, case.label)
            else:
                case.results(*setting)


def run_the_rest(runs):
    from zoo.kernels.cpu import glue
    from zoo.kernels.formats import affine
    from zoo.kernels.fusions.shortlist_cpu import Shortlist

    def same(actual, expected, **tolerance):
        if runs:
            torch.testing.assert_close(actual, expected, **{"rtol": 0, "atol": 0} | tolerance, equal_nan=True)

    # Every float16, widened, halved and rounded again: ties, subnormals, infinities and NaN.
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).view(1, 1, -1)
    same(zoo.kernels.output_gate(halves, torch.zeros_like(halves)), halves / 2)
    # The largest codes times the largest inputs, whose sums in 16 bits must not overflow.
    x = torch.ones(2, 256).index_fill(1, torch.arange(0, 256, 32), 0)
    for name, byte in (("int8", -128), ("int8", 127), ("affine4", 0), ("affine4", 255), ("q6_k", 0), ("q6_k", 255)):
        weight = zoo.kernels.quantized.allocate((2, 256), name)
        weight.values.fill_(byte), weight.scales.fill_(1 + 32 / 1024)
        if name == "q6_k":
            weight.values[:, 192:208], weight.values[:, 208:] = 1, torch.ones(1).half().view(torch.uint8)
        for rows in (x[:1], x):
            same(zoo.kernels.project(rows, [weight], round_for_bits=8)[0], rows @ weight.dequantize().T, rtol=1e-5)
    head, hidden, copied = torch.randn(300, 64).bfloat16(), torch.randn(1, 64), torch.empty(1, 64)
    affine.encode(head, "affine4")
    same(Shortlist(head, 300, 6).logits(hidden, None).amax(1), zoo.kernels.project(hidden, [head])[0].amax(1))
    glue.convert(head[:1], copied)
    same(copied, head[:1].float())
    glue.gather_columns(hidden, 1, torch.arange(63, -1, -1)[None], copied)
    same(copied, hidden.flip(1))
    same(glue.angles(torch.ones(3, 1).long(), hidden[0], torch.zeros(64).long(), 1)[0], hidden.double().cos().float())


def main(name):
    runs = os.environ.get("ZOO_CPU") == name
    if not runs:
        retarget(name)
    found = watch_compiler(runs)
    if not runs:  # No output is written, and the host reads some.
        torch.Tensor.new_empty = torch.Tensor.new_zeros
    run_cases(runs, every_format=runs and name == "avx2")  # The set of most processors that lack AVX-512.
    run_the_rest(runs)
    assert not (missing := every_kernel() - found.keys()), missing
    print(json.dumps({kernel: sorted(instructions) for kernel, instructions in found.items()}))


if __name__ == "__main__":
    main(sys.argv[1])
