"""Count the machine instructions for each weight in the inner loop of an H100's products, at Qwen3-4B's shapes.

python -m tests.gpu.instructions. It needs a process of its own, without TRITON_INTERPRET.
"""

import itertools
import json

import torch

import zoo
from tests.gpu import assembly
from tests.gpu.recording import H100, recording
from zoo.kernels.quantized import allocate

PRODUCTS = {  # the outputs of each weight, and their depth
    "q, k, v": ((4096, 1024, 1024), 2560),
    "o": ((2560,), 4096),
    "gate, up": ((9728, 9728), 2560),
    "down": ((2560,), 9728),
}


def per_weight(format, rows, name):
    widths, depth = PRODUCTS[name]
    x = torch.empty(rows, depth, dtype=torch.bfloat16, device="meta")
    weights, gated = [allocate((width, depth), format, "meta") for width in widths], name == "gate, up"
    with recording() as launches:
        zoo.kernels.project.using("triton")(x, weights, activation="swiglu" if gated else None)
    launch, tile = launches[0], launches[0].constants
    loop = assembly.inner_loop(launch.kernel.warmup(*launch.arguments, grid=launch.grid, **tile))
    return len(loop) * 32 * tile["num_warps"] / ((1 + gated) * tile["COLUMNS"] * tile["STEP"])


def main():
    assembly.pretend(H100)
    for format, rows, name in itertools.product(("int4", "fp8", "int8"), (1, 16), PRODUCTS):
        count = round(per_weight(format, rows, name), 2)
        print(json.dumps({"format": format, "rows": rows, "product": name, "instructions": count}), flush=True)


if __name__ == "__main__":
    main()
