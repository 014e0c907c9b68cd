"""The calls that `zoo check` makes of every op."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.compare import REORDERED, Case, Inputs
from zoo.kernels.format import FORMATS
from zoo.kernels.int8_pages import from_rows, to_rows
from zoo.kernels.layout import ExpertWeights, Pages, PageTable, Segments, States
from zoo.kernels.qwen4_cases import qwen4_cases

# Two trees, in no order. One is five deep, and its first two generations together are shorter than a window of taps.
_TREES: dict[str, Any] = {"lengths": (3, 1, 34, 1, 2, 9, 1, 5), "parents": (2, 3, 1, None, None, 1, 0, 4)}


def run_patch_embed(op: Callable[..., Any], make: Inputs, count: int, width: int, patch: int) -> list[Tensor]:
    return [op(make.values(count, 6 * patch * patch), make.weight(width, 3, 2, patch, patch), make.weight(width))]


def run_rms_norm(
    op: Callable[..., Any], make: Inputs, rows: int, width: int, zero_centered: bool = False, gated: bool = False
) -> list[Tensor]:
    x, gate = (make.values(rows, width + 16) * 300)[:, :width], make.values(rows, width) if gated else None
    return [op(x, make.weight(width), 1e-6, zero_centered=zero_centered, gate=gate)]


def run_output_gate(op: Callable[..., Any], make: Inputs, tokens: int, heads: int, dim: int) -> list[Tensor]:
    return [op(make.values(tokens, heads, dim), (make.values(tokens, heads, 2 * dim) * 4)[..., dim:])]


def run_route(
    op: Callable[..., Any], make: Inputs, tokens: int, experts: int, top_k: int, renormalize: bool
) -> Sequence[Tensor]:
    logits = make.leaf((make.constants(tokens, experts) * 8).round() / 4)  # With many ties.
    return op(logits, top_k, renormalize=renormalize)


def run_experts(
    op: Callable[..., Any], make: Inputs, tokens: int, experts: int, top_k: int, width: int, inner: int,
    transposed: bool = False, extras: bool = False, format: str | None = None,
) -> list[Tensor]:  # fmt: skip
    gate_up, down = (
        make.matrix(experts, *shape[:: -1 if transposed else 1], format=format)
        for shape in ((2 * inner, width), (width, inner))
    )
    if transposed:
        gate_up, down = gate_up.mT, down.mT
    weights = ExpertWeights(gate_up.narrow(-2, 0, inner), gate_up.narrow(-2, inner, inner), down)
    logits = make.constants(tokens, experts).float() + torch.linspace(3, -3, experts, device=make.device)
    shares, chosen = logits.softmax(1).topk(top_k)  # Some experts get no token.
    shares = make.leaf(shares)
    shapes = {"shared": (tokens, width), "shared_gate": (tokens, 1), "residual": (tokens, width)}
    added = {name: make.values(*shape) / 4 for name, shape in shapes.items() if extras}
    return [op(make.values(tokens, width), weights, shares, chosen.int(), **added)]


def run_grouped_project(
    op: Callable[..., Any], make: Inputs, counts: Sequence[int], width: int, depth: int, format: str | None = None,
    **rounding: int,
) -> list[Tensor]:  # fmt: skip
    x, weights = make.values(sum(counts), depth), make.matrix(len(counts), width, depth, format=format)
    return [op(x, weights, torch.tensor(counts).to(make.device, torch.int32), **rounding)]


def _scan_options(
    make: Inputs, lengths: Sequence[int], stored: bool, snapshots: bool, *shape: int
) -> tuple[dict[str, Any], list[Tensor]]:
    """A scan's keywords, and the tensors that it writes besides its output."""
    options: dict[str, Any] = {}
    written = []
    if stored:
        pool, slots = make.values(2 * len(lengths), *shape).float().clone(), make.order(2 * len(lengths))
        slots[2::3] = -1
        options["states"] = States(pool, pool, *(part.clone() for part in slots.chunk(2)))
        written.append(pool)
    if snapshots:
        options["snapshots"] = torch.full((sum(lengths), *shape), math.nan, device=make.device)
        written.append(options["snapshots"])
    return options, written


def run_causal_conv(
    op: Callable[..., Any], make: Inputs, lengths: Sequence[int], channels: int, taps: int = 4,
    parents: Sequence[int | None] | None = None, stored: bool = True, snapshots: bool = False,
) -> list[Tensor]:  # fmt: skip
    options, written = _scan_options(make, lengths, stored, snapshots, taps - 1, channels)
    x, weight = make.values(sum(lengths), channels + 16)[:, :channels], make.weight(channels, 1, taps)
    return [op(x, weight, Segments.of(lengths, parents, make.device), **options), *written]


def run_delta_rule(
    op: Callable[..., Any], make: Inputs, lengths: Sequence[int],
    heads: int, key_heads: int, key_dim: int, value_dim: int,
    parents: Sequence[int | None] | None = None, stored: bool = True, snapshots: bool = False,
) -> list[Tensor]:  # fmt: skip
    options, written = _scan_options(make, lengths, stored, snapshots, heads, key_dim, value_dim)
    tokens, segments = sum(lengths), Segments.of(lengths, parents, make.device)
    q, k = make.values(tokens, 2 * key_heads, key_dim).chunk(2, dim=1)
    v, g, beta = make.values(tokens, heads, value_dim), make.values(tokens, heads), make.values(tokens, heads)
    A_log = torch.linspace(-5, 1, heads, device=make.device)  # From a long memory to a short one.
    dt_bias = make.constants(heads)  # The gradients of these two are PyTorch's sums over that of g.
    return [op(q, k, v, g, beta, segments, A_log=A_log, dt_bias=dt_bias, **options), *written]


def run_swiglu(op: Callable[..., Any], make: Inputs, rows: int, width: int) -> list[Tensor]:
    return [op(*(make.values(rows, 2 * width) * 4).chunk(2, dim=1))]


def run_project(
    op: Callable[..., Any], make: Inputs, rows: int, depth: int, widths: Sequence[int],
    bias: bool = False, activation: str | None = None, residual: bool = False, format: str | None = None,
    **rounding: int,
) -> Sequence[Tensor]:  # fmt: skip
    return op(
        make.values(rows, depth),
        [make.matrix(width, depth, format=format) for width in widths],
        [make.weight(width) for width in widths] if bias else None,
        activation=activation,
        residual=make.values(rows, widths[0]) if residual else None,
        **rounding,
    )


def run_rotary(
    op: Callable[..., Any],
    make: Inputs,
    tokens: int,
    heads: int,
    kv_heads: int,
    dim: int,
    turned: int,
    norm: bool,
    store: bool,
    gated: bool = False,
    int8: bool = False,
) -> list[Tensor]:
    q, k, v = make.values(tokens, heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], dim=1)
    if gated:  # As in Qwen3.5: gates lie between the query heads, and the norms are zero-centred.
        q = make.values(tokens, heads, 2 * dim)[..., :dim]
    angles = make.constants(tokens, turned // 2).float() * 3
    norms = {"q_weight": make.weight(dim), "k_weight": make.weight(dim), "zero_centered": gated} if norm else {}
    if not store:
        return list(op(q, k, angles.cos(), angles.sin(), **norms))
    pages = Pages(*make.values(2, tokens // 16 + 2, kv_heads, 16, dim))
    if int8:  # Keys that are not turned are the same on both sides, and so are rounded alike.
        pages, angles = Pages(to_rows(pages.keys, torch.int8), to_rows(pages.values, torch.int8)), 0 * angles
    slots = make.order(tokens + 16)[:tokens].clone()
    slots[3::7] = -1
    outs = op(q, k, angles.cos(), angles.sin(), **norms, v=v, pages=pages, slots=slots)
    return [*outs, from_rows(pages.keys, dim), from_rows(pages.values, dim)]


def run_attention(
    op: Callable[..., Any], make: Inputs, lengths: Sequence[int], heads: int, kv_heads: int, dim: int,
    causal: bool = True, parents: Sequence[int | None] | None = None, with_lse: bool = True,
) -> list[Tensor]:  # fmt: skip
    q, k, v = make.values(sum(lengths), heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], dim=1)
    lse = q.new_full(q.shape[:2], math.nan, dtype=torch.float32) if with_lse else None
    out = op(q, k, v, Segments.of(lengths, parents, make.device), causal=causal, lse=lse)
    return [out] if lse is None else [out, lse]


def run_paged_attention(
    op: Callable[..., Any], make: Inputs, new: Sequence[int], stored: Sequence[int],
    heads: int, kv_heads: int, dim: int, int8: bool = False,
) -> list[Tensor]:  # fmt: skip
    most = max(stored) // 16 + 1
    pages = Pages(*make.values(2, len(new) * most, kv_heads, 16, dim))
    table = PageTable(make.order(len(new) * most).view(-1, most), torch.tensor(stored).to(make.device, torch.int32))
    for row, length in zip(table.pages.tolist(), stored, strict=True):  # A reused page can hold anything.
        for tensor in (pages.keys, pages.values):
            tensor[row[length // 16], :, length % 16 :] = math.nan
            tensor[row[length // 16 + 1 :]] = math.nan
    if int8:
        pages = Pages(to_rows(pages.keys, torch.int8), to_rows(pages.values, torch.int8))
    return [op(make.values(sum(new), heads, dim), pages, table, Segments.of(new, device=make.device))]


def cases() -> list[Case]:
    """The published head sizes, and sizes that are no multiple of any tile."""
    return [
        *_dense_cases(),
        *_expert_cases(),
        *_hybrid_cases(),
        *_quantized_cases(),
        *_backward_cases(),
        *qwen4_cases(),
    ]


def _dense_cases() -> Iterator[Case]:
    yield Case("patch_embed", "150 patches", partial(run_patch_embed, count=150, width=144, patch=16))
    yield Case("rms_norm", "19 x 2560", partial(run_rms_norm, rows=19, width=2560))
    yield Case("swiglu", "5 x 1100", partial(run_swiglu, rows=5, width=1100))
    for rows in (1, 7, 150):
        project = partial(run_project, rows=rows, depth=600)
        yield Case("project", f"{rows} x q, k, v + bias", partial(project, widths=(130, 36, 36), bias=True))
        yield Case("project", f"{rows} x SwiGLU", partial(project, widths=(100, 100), activation="swiglu"))
        yield Case("project", f"{rows} x residual", partial(project, widths=(100,), residual=True))
    narrow = partial(run_project, rows=20, depth=2100, widths=(9, 9), activation="swiglu", bias=True, residual=True)
    yield Case("project", "20 x narrow and deep", narrow)
    rotary = partial(run_rotary, tokens=19, heads=12, kv_heads=3)
    yield Case("rotary", "norm, cache, D 128", partial(rotary, dim=128, turned=128, norm=True, store=True))
    yield Case("rotary", "partial, D 256", partial(rotary, dim=256, turned=64, norm=True, store=True, gated=True))
    yield Case("rotary", "plain, D 72", partial(rotary, dim=72, turned=72, norm=False, store=False))
    for dim in (64, 128, 256):
        shape: dict[str, Any] = {"heads": 4, "kv_heads": 2, "dim": dim}
        yield Case("attention", f"causal, D {dim}", partial(run_attention, lengths=(1, 2, 63, 140), **shape))
        decode = partial(run_paged_attention, new=(1, 1, 1), stored=(1, 17, 300), **shape)
        yield Case("paged_attention", f"decode, D {dim}", decode)
    attention = partial(run_attention, lengths=(3, 70, 1, 66), heads=2, kv_heads=2)
    yield Case("attention", "parents, D 128", partial(attention, dim=128, parents=(1, None, 1, None)))
    yield Case("attention", "trees", partial(run_attention, heads=2, kv_heads=1, dim=64, **_TREES))
    yield Case("attention", "bidirectional, D 72", partial(attention, dim=72, causal=False))
    mixed = partial(run_paged_attention, new=(70, 1, 5), stored=(135, 48, 5), heads=3, kv_heads=1, dim=128)
    yield Case("paged_attention", "prefill with decode, D 128", mixed)
    paged = partial(run_paged_attention, heads=5, kv_heads=1, dim=64)
    yield Case("paged_attention", "drafts", partial(paged, new=(4, 2, 4), stored=(4, 130, 515)))
    yield Case("paged_attention", "decode, then a late chunk", partial(paged, new=(1, 1, 20), stored=(400, 3, 1100)))
    alike = partial(run_attention, lengths=(40, 40), heads=4, kv_heads=2, dim=64, with_lse=False)
    yield Case("attention", "equal lengths", alike)


def _expert_cases() -> Iterator[Case]:
    yield Case("route", "8 of 256", partial(run_route, tokens=5, experts=256, top_k=8, renormalize=True))
    yield Case("route", "3 of 60, as they are", partial(run_route, tokens=5, experts=60, top_k=3, renormalize=False))
    yield Case("grouped_project", "4 groups", partial(run_grouped_project, counts=(3, 0, 70, 1), width=40, depth=100))
    experts = partial(run_experts, experts=6, top_k=2, width=112, inner=80)
    for tokens in (1, 9, 250):
        yield Case("experts", f"{tokens} x with shared expert", partial(experts, tokens=tokens, extras=True))
        yield Case("experts", f"{tokens} x transposed", partial(experts, tokens=tokens, transposed=True))


def _hybrid_cases() -> Iterator[Case]:
    yield Case("rms_norm", "zero-centred", partial(run_rms_norm, rows=3, width=2048, zero_centered=True))
    yield Case("rms_norm", "gated", partial(run_rms_norm, rows=19, width=128, gated=True))
    yield Case("output_gate", "D 256", partial(run_output_gate, tokens=3, heads=6, dim=256))
    yield Case("causal_conv", "10 taps", partial(run_causal_conv, lengths=(12, 1), channels=40, taps=10))
    scans: dict[str, Callable[..., list[Tensor]]] = {
        "causal_conv": partial(run_causal_conv, channels=560),
        "delta_rule": partial(run_delta_rule, heads=2, key_heads=1, key_dim=128, value_dim=128),
    }
    for op, run in scans.items():
        yield Case(op, "decode", partial(run, lengths=(1, 1, 1)))
        yield Case(op, "prefill", partial(run, lengths=(130, 1, 2)))
        yield Case(op, "decode, then prefill", partial(run, lengths=(1, 1, 70)))
        yield Case(op, "parents", partial(run, lengths=(3, 2, 70, 9), parents=(1, None, None, 2), stored=False))
        yield Case(op, "snapshots", partial(run, lengths=(1, 4), parents=(None, 0), snapshots=True))
    yield Case("causal_conv", "trees", partial(run_causal_conv, channels=40, **_TREES))
    narrow: dict[str, Any] = {"heads": 1, "key_heads": 1, "key_dim": 32, "value_dim": 32}
    yield Case("delta_rule", "trees", partial(run_delta_rule, **narrow, **_TREES))


def _unpacked_formats() -> list[str]:
    return [name for name, format in FORMATS.items() if not format.packing and name != "fp8_rows"]


def packed_cases() -> Iterator[Case]:
    """Each of the other formats in both of its decoders' forms, and a few of them in every kernel that uses those.

    Pages of int8 are here too.
    """
    for dim in (72, 128):
        heads: dict[str, Any] = {"heads": 3, "kv_heads": 1, "dim": dim, "int8": True}
        yield Case(
            "rotary", f"int8 pages, D {dim}", partial(run_rotary, tokens=9, turned=64, norm=False, store=True, **heads)
        )
        yield Case(
            "paged_attention",
            f"int8 pages, D {dim}",
            partial(run_paged_attention, new=(1, 40), stored=(70, 45), **heads),
        )
    for format in sorted(FORMATS.keys() - _unpacked_formats()):
        project = partial(run_project, depth=812, widths=(20,), format=format)
        for rows in (1, 3):
            yield Case("project", f"{rows} x {format}", partial(project, rows=rows))
    for format in ("q4_k", f"uint4_g128{REORDERED}"):
        project = partial(run_project, rows=70, depth=512, widths=(40, 40), activation="swiglu", format=format)
        yield Case("project", f"70 x {format}", project)
        yield Case("project", f"backward, {format}", project, backward=True)
        for tokens in (1, 20):
            experts = partial(run_experts, tokens=tokens, experts=3, top_k=2, width=48, inner=32, format=format)
            yield Case("experts", f"{tokens} x {format}", experts)


def _quantized_cases() -> Iterator[Case]:
    for format in _unpacked_formats():
        project = partial(run_project, depth=300, format=format)
        experts = partial(run_experts, experts=3, top_k=2, width=144, inner=128, format=format)
        for rows in (1, 7, 150):
            shape: dict[str, Any] = (
                {"widths": (130, 130), "activation": "swiglu"} if rows == 7 else {"widths": (130, 36)}
            )
            yield Case("project", f"{rows} x {format}", partial(project, rows=rows, **shape))
        for tokens in (1, 40):
            yield Case("experts", f"{tokens} x {format}", partial(experts, tokens=tokens))
            if FORMATS[format].transposable:
                yield Case(
                    "experts", f"{tokens} x {format}, transposed", partial(experts, tokens=tokens, transposed=True)
                )


def _backward_cases() -> Iterator[Case]:
    def case(op: str, label: str, run: Callable[..., Sequence[Tensor]], **options: Any) -> Case:
        return Case(op, f"backward, {label}", partial(run, **options), backward=True)

    yield case("patch_embed", "70 patches", run_patch_embed, count=70, width=72, patch=4)
    yield case("rms_norm", "zero-centred", run_rms_norm, rows=19, width=2560, zero_centered=True)
    yield case("rms_norm", "gated", run_rms_norm, rows=40, width=128, gated=True)
    yield case("swiglu", "5 x 1100", run_swiglu, rows=5, width=1100)
    yield case("output_gate", "D 256", run_output_gate, tokens=3, heads=6, dim=256)
    project = partial(run_project, rows=70, depth=300)
    yield case("project", "q, k, v + bias", project, widths=(130, 36, 36), bias=True)
    yield case("project", "SwiGLU", project, widths=(100, 100), activation="swiglu")
    yield case("project", "residual", project, widths=(100,), residual=True)
    for format in _unpacked_formats():
        yield case("project", format, project, rows=20, widths=(130,), format=format)
    rotary = partial(run_rotary, tokens=5, heads=4, kv_heads=2, store=False)
    yield case("rotary", "partial, D 256", rotary, dim=256, turned=64, norm=True, gated=True)
    for dim in (64, 128, 256):
        shape: dict[str, Any] = {"lengths": (3, 70, 1, 18), "parents": (1, None, 1, None), "heads": 2, "kv_heads": 1}
        yield case("attention", f"parents, D {dim}", run_attention, dim=dim, **shape)
    yield case("attention", "trees", run_attention, heads=2, kv_heads=1, dim=64, **_TREES)
    yield case("attention", "bidirectional", run_attention, lengths=(3, 70), heads=1, kv_heads=1, dim=72, causal=False)
    yield case("route", "8 of 256", run_route, tokens=5, experts=256, top_k=8, renormalize=True)
    yield case("route", "3 of 60, as they are", run_route, tokens=5, experts=60, top_k=3, renormalize=False)
    yield case("grouped_project", "4 groups", run_grouped_project, counts=(3, 0, 70, 1), width=40, depth=100)
    experts = partial(run_experts, tokens=20, experts=3, top_k=2, width=48, inner=40)
    yield case("experts", "with shared expert", experts, extras=True)
    yield case("experts", "transposed", experts, transposed=True)
    yield case("experts", "fp8, transposed", experts, width=144, inner=128, transposed=True, format="fp8")
    family: dict[str, Any] = {"lengths": (3, 1, 40, 9, 1), "parents": (4, None, None, 2, 1)}
    yield case("causal_conv", "parents and states", run_causal_conv, channels=100, **family)
    yield case(
        "delta_rule", "parents and states", run_delta_rule, heads=2, key_heads=1, key_dim=128, value_dim=128, **family
    )
