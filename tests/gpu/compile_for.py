"""Compile every distinct launch for one GPU, and print what each needs: python -m tests.gpu.compile_for sm_90 FOLDER...

It needs a process of its own, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.gpu.recording import look, narrow, one_of_each_block, recording, step, train, with_lora, without_cache
from zoo.kernels import cases
from zoo.kernels.gpu.launch import Card

TARGETS = {
    "sm_75": (GPUTarget("cuda", 75, 32), Card(64 * 1024, 40, matrix_units=False)),
    "sm_80": (GPUTarget("cuda", 80, 32), Card(163 * 1024, 108)),
    "sm_89": (GPUTarget("cuda", 89, 32), Card(99 * 1024, 128)),
    "sm_90": (GPUTarget("cuda", 90, 32), Card(227 * 1024, 132)),
    "sm_100": (GPUTarget("cuda", 100, 32), Card(227 * 1024, 148)),
    "sm_120": (GPUTarget("cuda", 120, 32), Card(99 * 1024, 170)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Card(64 * 1024, 304, warp_size=64, nvidia=False)),
}


# Compiling takes most of CI's time. One target gets every launch. The others get every kernel with every tile that it
# takes, and not again for each size of a matrix or count of heads; the one with the least shared memory also gets fp32.
THOROUGH, SMALLEST = "sm_90", "sm_75"
_TILE = re.compile(r"ROWS|COLUMNS|STEP|CHUNK|DIM|FORMAT|GATED|PAGE|CAUSAL|\w*BLOCK|num_\w+")


def tiling(launch):
    return launch.name, launch.arguments[0].dtype, *(own for own in launch.constants.items() if _TILE.fullmatch(own[0]))


def launches(name, folders):
    """Those of the full-size models in 16 bits, and those of `zoo check` in 32."""
    half = torch.float16 if name == "sm_75" else torch.bfloat16
    with recording(TARGETS[name][1]) as recorded:
        for folder in map(Path, folders):
            network = one_of_each_block(folder, half)
            for counts in ([1], [1] * 8, [1] * 100, [300, 1], [4096]):
                step(network, counts, past=100)()
            step(network, [4, 4], past=100, verify=True)()
            without_cache(network, [300, 20], [None, 0])
            if network.tower:
                look(network, 30, 40)
            train(network.requires_grad_(), [300, 20], [None, 0])
        for format in ("fp8", "int8", "int4"):
            network = narrow(one_of_each_block(folder, half), format)
            del network.decoder.layers[1:]
            for counts in ([1], [1] * 8, [300]) if name == THOROUGH or format == "int4" else ([1],):
                step(network, counts, past=100)()
        train(with_lora(narrow(one_of_each_block(folder, half), "int4")), [300])
        from_models = len(recorded)
        for case in cases.cases() if name in (THOROUGH, SMALLEST) else ():
            if (name, case.label) != ("sm_75", "backward, parents, D 256"):  # That is refused.
                case.results("triton", torch.device("cpu"), torch.float32, torch.float32)
    distinct = {}
    for index, launch in enumerate(recorded):
        key = launch.specialisation() if name == THOROUGH and index < from_models else tiling(launch)
        distinct.setdefault(key, (launch, index < from_models))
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


def share_of_wide_loads(ptx):
    """Of the bytes that the code's loads from global memory name, those that come 16 at a time."""
    loads = re.findall(r"ld\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    sizes = [int(count or 1) * int(bits) // 8 for count, bits in loads]
    sizes += [int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global .*\], (\w+)", ptx)]
    return sum(size for size in sizes if size >= 16) / max(1, sum(sizes))


def main(name, *folders):
    target, card = TARGETS[name]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
        )
    )
    for launch, from_model in launches(name, folders):
        start = time.perf_counter()
        compiled = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)
        assert compiled.metadata.target == target
        report = {
            "kernel": launch.name,
            "constants": launch.constants,
            "backward": launch.backward,
            "seconds": round(time.perf_counter() - start, 1),
            "from_model": from_model,
            "fp32": launch.arguments[0].dtype == torch.float32,
            "fits": compiled.metadata.shared <= card.shared_memory,
            "shared": compiled.metadata.shared,
            "stack": stack_bytes(compiled),
            "wide_loads": round(share_of_wide_loads(compiled.asm.get("ptx", "")), 2),
            "has_dot": "tt.dot" in compiled.asm["ttir"],
            "tf32": "inputPrecision = tf32" in compiled.asm["ttir"],
            "matrix_units": bool(
                re.search(r"wgmma|mma\.sync|tcgen05\.mma|v_mfma", compiled.asm.get("ptx") or compiled.asm["amdgcn"])
            ),
        }
        print(json.dumps(report, default=str), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
