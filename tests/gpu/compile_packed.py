"""Compile the products of packed formats and attention on int8 pages, at Qwen3-4B's shapes, and print what each needs.

python -m tests.gpu.compile_packed TARGET [--everything]. It needs a process of its own, without TRITON_INTERPRET.
"""

import json
import sys

import torch

import zoo
from tests.gpu import assembly
from tests.gpu.compile_for import TARGETS
from tests.gpu.recording import recording
from zoo.kernels import ExpertWeights, Pages, PageTable, Segments
from zoo.kernels.format import FORMATS
from zoo.kernels.int8_pages import row_width
from zoo.kernels.quantized import allocate

# Between them, these have every part that a packing can have.
SAMPLE = ("affine4", "q5_k", "q6_k", "mxfp4", "nvfp4", "uint8_g128")


def run_products(format, dtype, everything):
    gate_and_up = [allocate((9728, 2560), format, "meta") for _ in range(2)]
    for rows in (1, 16, 4096) if everything else (1, 16):
        x = torch.empty(rows, 2560, dtype=dtype, device="meta")
        zoo.kernels.project.using("triton")(x, gate_and_up, activation="swiglu")
    if everything == "with experts":
        stacks = ExpertWeights(
            *(allocate((128, *shape), format, "meta") for shape in [(768, 2048)] * 2 + [(2048, 768)])
        )
        for tokens in (1, 64):
            x, shares = torch.empty(tokens, 2048, dtype=dtype, device="meta"), torch.empty(tokens, 8, device="meta")
            zoo.kernels.experts.using("triton")(x, stacks, shares, shares.int())


def run_int8_pages(dtype):
    for tokens in (1, 512):
        q, k = (torch.empty(tokens, heads, 128, dtype=dtype, device="meta") for heads in (32, 8))
        pages = Pages(*torch.empty(2, 64, 8, 16, row_width(128, torch.int8), dtype=torch.int8, device="meta"))
        numbers, angles = torch.empty(1, 512, dtype=torch.int32, device="meta"), torch.empty(tokens, 64, device="meta")
        zoo.kernels.rotary.using("triton")(q, k, angles, angles, v=k, pages=pages, slots=numbers[0, :tokens])
        table = PageTable(numbers, numbers[0, :1])
        zoo.kernels.paged_attention.using("triton")(q, pages, table, Segments.of([tokens], device="meta"))


def main(name, everything):
    card, dtype = TARGETS[name], torch.float16 if name == "sm_75" else torch.bfloat16
    assembly.pretend(card)
    formats = [name for name, format in FORMATS.items() if format.packing] if everything else SAMPLE
    for format in (*formats, "int8 pages"):
        with recording(card) as launches:
            if format in FORMATS:
                run_products(format, dtype, "with experts" if everything and format in SAMPLE[:3] else everything)
            else:
                run_int8_pages(dtype)
        for launch in launches:
            tile = launch.constants
            compiled = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **tile)
            report = {"format": format, "kernel": launch.name, "rows": tile.get("ROWS")}
            report |= {"fits": compiled.metadata.shared <= card.shared_memory, "stack": assembly.stack_bytes(compiled)}
            if launch.name == "project._project" and name == "sm_90":
                per_thread = 2 * tile["COLUMNS"] * tile["STEP"] / (32 * tile["num_warps"])
                report["instructions"] = round(len(assembly.inner_loop(compiled)) / per_thread, 1)
            print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], "--everything" in sys.argv)
