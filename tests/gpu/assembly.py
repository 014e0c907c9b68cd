"""Compiling a recorded launch for a card that is not there, and counting what its machine code does."""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget


def pretend(card):
    """Make Triton compile for this card. It needs a process of its own, without TRITON_INTERPRET."""
    target = GPUTarget("cuda", card.capability, 32) if card.nvidia else GPUTarget("hip", card.name, card.warp_size)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
        )
    )
    return target


def _dump(compiled, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout


def stack_bytes(compiled):
    """Of each thread. Registers that do not fit spill there."""
    if "amdgcn" in compiled.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", compiled.asm["amdgcn"])[1])
    return int(re.search(r"STACK:(\d+)", _dump(compiled, "-res-usage"))[1])


def share_of_wide_loads(ptx):
    """Of the bytes that the code's loads from global memory name, those that come 16 at a time."""
    loads = re.findall(r"ld\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    sizes = [int(count or 1) * int(bits) // 8 for count, bits in loads]
    sizes += [int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global .*\], (\w+)", ptx)]
    return sum(size for size in sizes if size >= 16) / max(1, sum(sizes))


def inner_loop(compiled):
    """The instructions of the longest loop in NVIDIA's machine code, or all of them if no branch goes back."""
    lines = re.findall(r"/\*(\w{4,})\*/\s+(.*?) ?;", _dump(compiled, "-sass"))
    code = [(int(place, 16), text) for place, text in lines if text != "NOP"]
    branches = ((place, re.search(r"\bBRA\b.*0x(\w+)", text)) for place, text in code)
    spans = [(int(target[1], 16), place) for place, target in branches if target and int(target[1], 16) < place]
    first, last = max(spans, key=lambda span: span[1] - span[0], default=(0, code[-1][0]))
    return [text for place, text in code if first <= place <= last]


def warp_layouts(compiled):
    """How the warps of a program lie over the rows and columns of its matrix products."""
    layouts = re.findall(r"nvidia_mma<\{.*?warpsPerCTA = \[(\d+), (\d+)\]", compiled.asm["ttgir"])
    return sorted({(int(rows), int(columns)) for rows, columns in layouts})
