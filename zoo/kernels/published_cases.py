"""The calls that `zoo check` makes on a GPU at the sizes of published models.

Each op launches a thousand programs or more. A race, in a kernel or from its compiler, may need that many to show.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from zoo.kernels import cases, fusion_cases, qwen4_cases
from zoo.kernels.compare import Case

REPEATS = 5  # All of them must give the same bits.


def published_cases() -> Iterator[Case]:
    def case(op: str, label: str, run: Callable[..., Any], backward: bool = False, **sizes: Any) -> Iterator[Case]:
        yield Case(op, label, partial(run, **sizes), seeded_on_device=True)
        if backward:
            yield Case(op, f"backward, {label}", partial(run, **sizes), backward=True, seeded_on_device=True)

    dense, hybrid = "Qwen3-4B", "Qwen3.5-35B-A3B"
    yield from case("patch_embed", "Qwen3-VL-4B", cases.run_patch_embed, count=32_768, width=1024, patch=16)
    yield from case("rms_norm", dense, cases.run_rms_norm, rows=4096, width=2560, backward=True)
    yield from case("swiglu", dense, cases.run_swiglu, rows=512, width=9728, backward=True)
    mlp: dict[str, Any] = {"depth": 2560, "widths": (9728, 9728), "activation": "swiglu"}
    for rows, format in ((1, None), (16, "int4"), (1024, "fp8")):
        yield from case(
            "project", f"{dense}, {rows} x {format or 'plain'}", cases.run_project, rows=rows, format=format, **mlp
        )
    yield from case("project", f"{hybrid}, 8 x split", cases.run_project, rows=8, depth=4096, widths=(2048,))
    heads: dict[str, Any] = {"heads": 32, "kv_heads": 8, "dim": 128}
    yield from case("rotary", dense, cases.run_rotary, tokens=1024, turned=128, norm=True, store=True, **heads)
    yield from case("attention", dense, cases.run_attention, lengths=[1024] * 4, backward=True, **heads)
    mixed: dict[str, Any] = {"new": [1, 1, 1, 4096], "stored": [8000, 100, 3000, 4500]}
    yield from case("paged_attention", f"{dense}, mixed", cases.run_paged_attention, **mixed, **heads)
    yield from case("paged_attention", f"{dense}, verify", cases.run_paged_attention, new=[4], stored=[32_768], **heads)
    yield from case("output_gate", hybrid, cases.run_output_gate, tokens=1024, heads=16, dim=256, backward=True)
    yield from case("route", hybrid, cases.run_route, tokens=4096, experts=256, top_k=8, renormalize=True)
    yield from case("causal_conv", hybrid, cases.run_causal_conv, lengths=[256] * 8, channels=8192, backward=True)
    delta = partial(cases.run_delta_rule, heads=32, key_heads=16, key_dim=128, value_dim=128)
    yield from case("delta_rule", f"{hybrid}, decode", delta, lengths=[1] * 8)
    yield from case("delta_rule", f"{hybrid}, prefill", delta, lengths=[256] * 8)
    yield from case("delta_rule", f"{hybrid}, short prompts", delta, lengths=[40] * 16, stored=False, backward=True)
    experts = partial(cases.run_experts, experts=128, top_k=8, width=2048, inner=768)
    for tokens in (1, 2048):
        yield from case("experts", f"Qwen3-30B-A3B, {tokens} x", experts, tokens=tokens)
    groups: dict[str, Any] = {"counts": [300, 0, 40, 172] * 16, "width": 2048, "depth": 512}
    yield from case("grouped_project", hybrid, cases.run_grouped_project, backward=True, **groups)
    qwen4 = "Qwen3.8-Flash-Next"
    for op, run in qwen4_cases.OF_STREAMS.items():
        yield from case(op, qwen4, run, tokens=1024, count=4, width=2560, backward=True)
    late: dict[str, Any] = {"new": [1, 1024], "stored": [32_768, 9000], "dim": 128}
    yield from case("pool_keys", qwen4, qwen4_cases.run_pool_keys, turned=64, **late)
    yield from case("select_keys", qwen4, qwen4_cases.run_select_keys, heads=4, budget=2048, **late)
    sparse: dict[str, Any] = {"heads": 24, "kv_heads": 2, "dim": 256, "width": 2051, "stored": 8192}
    yield from case("sparse_attention", qwen4, qwen4_cases.run_sparse_attention, tokens=512, backward=True, **sparse)
    adapted: dict[str, Any] = {"rows": 1, "widths": (4096, 1024, 1024), "ranks": (16, 16, 16), "norm": True}
    yield from case("fused project", f"{dense}, 1 x norm, LoRA", fusion_cases.run_project, depth=2560, **adapted)
    shared: dict[str, Any] = {"shared_inner": 512, "count": 64, "top_k": 8, "width": 2048, "inner": 512}
    yield from case("fused experts", f"{hybrid}, 2 x", fusion_cases.run_fused_experts, tokens=2, **shared)
    yield from case("layer_norm", "Qwen3-VL-4B", fusion_cases.run_layer_norm, rows=4096, width=1024)
    yield from case("log_probabilities", dense, fusion_cases.run_log_probabilities, count=256, size=151_936)
    usual = [(0.6, 20, 0.95, 0)] * 32
    yield from case("choose_tokens", dense, fusion_cases.run_choose_tokens, size=151_936, settings=usual, ranked=64)
