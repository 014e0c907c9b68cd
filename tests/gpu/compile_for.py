"""Compile every distinct launch for one GPU, and print what each needs: python -m tests.gpu.compile_for sm_90 FOLDER...

It needs a process of its own, without TRITON_INTERPRET. With --all-tiles, any target gets all that sm_90 does.
"""

import json
import re
import sys
import time
from pathlib import Path

import torch

from tests.gpu import assembly
from tests.gpu.recording import look, narrow, one_of_each_block, recording, step, train, with_lora
from zoo.kernels import cases, fusions
from zoo.kernels.gpu import tuning
from zoo.kernels.gpu.launch import Card
from zoo.kernels.quantized import allocate
from zoo.sampling.settings import SamplingParams
from zoo.tasks.loss import Distribution, _chunk_scores

TARGETS = {
    card.name: card
    for card in (
        Card("sm_75", 75, 64 * 1024, 40),
        Card("sm_80", 80, 163 * 1024, 108),
        Card("sm_89", 89, 99 * 1024, 128),
        Card("sm_90", 90, 227 * 1024, 132),
        Card("sm_100", 100, 227 * 1024, 148),
        Card("sm_120", 120, 99 * 1024, 170),
        Card("gfx942", 0, 64 * 1024, 304, warp_size=64),
    )
}
THOROUGH, SMALLEST = "sm_90", "sm_75"
_TILE = re.compile(r"ROWS|COLUMNS|STEP|CHUNK|DIM_BLOCK|K_BLOCK|SIDE|FORMAT|PROMPTS|num_\w+")
_SAMPLING = SamplingParams(temperature=1, top_k=20, presence_penalty=1)


def tiling(launch):
    """A kernel is compiled with each of its tiles, and not again for each size of a matrix or count of heads."""
    is_gated = any(isinstance(argument, tuple) and len(argument) == 2 for argument in launch.arguments)
    is_gated &= launch.constants.get("ACTIVATION", "swiglu") == "swiglu"
    tile = [constant for constant in launch.constants.items() if _TILE.fullmatch(constant[0])]
    follows_parents = launch.name == "causal_conv._convolve" and launch.arguments[4] is not None
    return launch.name, launch.arguments[0].dtype, is_gated, follows_parents, *tile


def run_model(network):
    for counts in ([1], [1] * 8, [1] * 32, [1, 4096]):
        step(network, counts, past=100, sampling=_SAMPLING)()
    step(network, [4, 4], past=100, verify=True)()
    if network.tower:
        with torch.no_grad():
            look(network, 30, 40)
    train(network.requires_grad_(), [4000, 20], [None, 0])
    rows = torch.zeros(4, dtype=torch.int64, device="meta")
    _chunk_scores(
        network,
        Distribution(),
        torch.empty(4, network.config.hidden_size, dtype=network.dtype, device="meta"),
        rows,
        rows,
    )


def run_quantized(folder, card, dtype, formats):
    for format in formats:
        network = narrow(one_of_each_block(folder, dtype), format)
        del network.decoder.layers[:-1]
        for counts in ([1], [1] * 8, [4096]):
            step(network, counts, past=100)()
    for counts in ([1], [1] * 8):
        step(with_lora(network) if counts == [1] else network, counts, past=100)()
    train(network, [300])
    if card.float8:
        x, weight = torch.empty(4096, 2560, dtype=dtype, device="meta"), allocate((4096, 2560), "fp8", "meta")
        for rows in (x[:1], x):
            fusions.project(rows, [weight], float8_inputs=True)


def launches(card, folders, everything):
    """Each distinct launch, and whether it is a first guess of a full-size model.

    Compiling takes most of CI's time. So all targets get all kernels in 16 bits with their first guesses, and int4.
    The thorough one gets all candidates and all formats, and the one with the least shared memory gets fp32 too.
    """
    half = torch.float16 if card.name == "sm_75" else torch.bfloat16
    distinct = {}
    with recording(card) as recorded:
        for index in tuning.each_candidate(None if everything else 1):
            for folder in map(Path, folders):
                run_model(one_of_each_block(folder, half))
            run_quantized(folder, card, half, ("fp8", "int8", "int4") if everything else ("int4",))
            for launch in recorded:
                distinct.setdefault(tiling(launch), (launch, index == 0))
            recorded.clear()
        for case in cases.cases() if card.name == SMALLEST else ():
            if case.label != "backward, parents, D 256":  # That is refused.
                case.results("triton", torch.device("cpu"), torch.float32, torch.float32)
        for launch in recorded:
            distinct.setdefault(tiling(launch), (launch, False))
    return distinct.values()


def main(name, *folders, everything=False):
    card = TARGETS[name]
    target = assembly.pretend(card)
    for launch, first_guess in launches(card, folders, everything or name == THOROUGH):
        start = time.perf_counter()
        compiled = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)
        assert compiled.metadata.target == target
        code = compiled.asm.get("ptx") or compiled.asm["amdgcn"]
        report = {
            "kernel": launch.name,
            "constants": launch.constants,
            "backward": launch.backward,
            "seconds": round(time.perf_counter() - start, 1),
            "first_guess": first_guess,
            "fp32": launch.arguments[0].dtype == torch.float32,
            "float8_inputs": launch.arguments[0].dtype == torch.float8_e4m3fn,
            "fits": compiled.metadata.shared <= card.shared_memory,
            "shared": compiled.metadata.shared,
            "stack": assembly.stack_bytes(compiled),
            "wide_loads": round(assembly.share_of_wide_loads(compiled.asm.get("ptx", "")), 2),
            "warp_layouts": assembly.warp_layouts(compiled),
            "has_dot": "tt.dot" in compiled.asm["ttir"],
            "tf32": "inputPrecision = tf32" in compiled.asm["ttir"],
            "matrix_units": bool(re.search(r"wgmma|mma\.sync|tcgen05\.mma|v_mfma", code)),
            "float8_units": bool(re.search(r"mma\S*(e4m3|f8f6f4)", code)),
        }
        print(json.dumps(report, default=str), flush=True)


if __name__ == "__main__":
    main(*(word for word in sys.argv[1:] if word != "--all-tiles"), everything="--all-tiles" in sys.argv)
