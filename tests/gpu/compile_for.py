"""Compile every distinct launch for one GPU, and print what each needs: python -m tests.gpu.compile_for sm_90 FOLDER...

It needs a process of its own, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.gpu.recording import look, one_of_each_block, recording, step, without_cache
from zoo.kernels import cases, compare
from zoo.kernels.gpu.launch import Card
from zoo.kernels.table import OPS

TARGETS = {
    "sm_75": (GPUTarget("cuda", 75, 32), Card(64 * 1024, 40, matrix_units=False)),
    "sm_80": (GPUTarget("cuda", 80, 32), Card(163 * 1024, 108)),
    "sm_89": (GPUTarget("cuda", 89, 32), Card(99 * 1024, 128)),
    "sm_90": (GPUTarget("cuda", 90, 32), Card(227 * 1024, 132)),
    "sm_100": (GPUTarget("cuda", 100, 32), Card(227 * 1024, 148)),
    "sm_120": (GPUTarget("cuda", 120, 32), Card(99 * 1024, 170)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Card(64 * 1024, 304)),
}


def launches(name, folders):
    """Those of the full-size models in 16 bits, and those of `zoo check` in 16 and 32."""
    half = torch.float16 if name == "sm_75" else torch.bfloat16
    with recording(TARGETS[name][1]) as recorded:
        for folder in folders:
            network = one_of_each_block(Path(folder), half)
            for counts in ([1], [1] * 8, [1] * 100, [300, 1], [4096]):
                step(network, counts, past=100)()
            without_cache(network, [300, 20], [None, 0])
            if network.tower:
                look(network, 30, 40)
        from_models = len(recorded)
        for case in cases.cases():
            for dtype in (half, torch.float32):
                case.run(
                    OPS[case.op].using("triton"), compare.Inputs(torch.device("cpu"), dtype, dtype, torch.Generator())
                )
    distinct = {}
    for index, launch in enumerate(recorded):
        distinct.setdefault(launch.specialisation(), (launch, index < from_models))
    return distinct.values()


def stack_bytes(compiled):
    """Of each thread. Registers that do not fit spill there."""
    if "amdgcn" in compiled.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", compiled.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main(name, *folders):
    target, card = TARGETS[name]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
        )
    )
    for launch, from_model in launches(name, folders):
        compiled = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)
        assert compiled.metadata.target == target
        report = {
            "kernel": launch.name,
            "constants": launch.constants,
            "from_model": from_model,
            "fp32": launch.arguments[0].dtype == torch.float32,
            "fits": compiled.metadata.shared <= card.shared_memory,
            "shared": compiled.metadata.shared,
            "stack": stack_bytes(compiled),
            "has_dot": "tt.dot" in compiled.asm["ttir"],
            "tf32": "inputPrecision = tf32" in compiled.asm["ttir"],
            "matrix_units": bool(
                re.search(r"wgmma|mma\.sync|tcgen05\.mma|v_mfma", compiled.asm.get("ptx") or compiled.asm["amdgcn"])
            ),
        }
        print(json.dumps(report, default=str), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
