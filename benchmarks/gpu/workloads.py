"""Every op at the sizes of published models, with other implementations to compare it with."""

import importlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.timing import Bench
from zoo.kernels import ExpertWeights, Pages, PageTable, Segments, States
from zoo.kernels.quantized import Matrix, allocate
from zoo.kernels.table import OPS, Kernels

TRITON = Kernels.choose("triton")
Call = Callable[[], Any]


@dataclass(frozen=True)
class Workload:
    """One op on fixed inputs."""

    op: str
    label: str
    call: Call  # zoo's Triton kernel
    bytes: float  # the least memory traffic that the op needs
    flops: float = 0  # the least arithmetic
    peers: Mapping[str, Call] = field(default_factory=dict)  # other implementations, by name
    trained: Sequence[Tensor] = ()  # the inputs whose gradients the backward pass is timed for
    brief: bool = False  # It takes microseconds, and so is timed in a CUDA graph.


def _memory_bound(
    op: str, label: str, *args: Any, brief: bool = False, trained: Sequence[Tensor] = (), **options: Any
) -> Workload:
    """A workload whose arithmetic is negligible, compared with the op's reference in PyTorch."""
    size = sum(x.nbytes for x in args if isinstance(x, Tensor)) + args[0].nbytes * (op != "route")
    call, peer = (partial(OPS[op].using(side), *args, **options) for side in ("triton", "reference"))
    return Workload(op, label, call, size, 0, {"PyTorch": peer}, trained, brief)


def _small_ops(bench: Bench) -> Iterator[Workload]:
    tokens, width, make = bench.size(8192, 2), bench.size(2560, 32), bench.random
    x, weight = make(tokens, width), make(width)
    peer: dict[str, Call] = {"F.rms_norm": partial(F.rms_norm, x, [width], weight, 1e-6)}
    yield Workload(
        "rms_norm", f"{tokens} x {width}", partial(TRITON.rms_norm, x, weight, 1e-6), 2 * x.nbytes, 0, peer, [x]
    )
    gate, up = (make(tokens, bench.size(9728, 32)) for _ in range(2))
    yield _memory_bound("swiglu", f"{tokens} rows", gate, up, trained=[gate, up])
    x, gate = (make(tokens, bench.size(16, 1), 256) for _ in range(2))
    yield _memory_bound("output_gate", f"{tokens} rows", x, gate, trained=[x, gate])
    q, k, angles = make(tokens, bench.size(32, 2), 128), make(tokens, bench.size(8, 1), 128), make(tokens, 64).float()
    yield _memory_bound(
        "rotary",
        f"{tokens} rows",
        q,
        k,
        angles.cos(),
        angles.sin(),
        q_weight=make(128),
        k_weight=make(128),
        trained=[q, k],
    )
    logits = make(tokens, 256)
    yield _memory_bound("route", f"{tokens} rows, 8 of 256", logits, 8, trained=[logits])
    x, taps = make(tokens, channels := bench.size(8192, 32)), make(channels, 1, 4)
    peer = {"F.conv1d": lambda: F.silu(F.conv1d(x.T[None], taps, padding=3, groups=channels))}
    call = partial(TRITON.causal_conv, x, taps, Segments.of([tokens], device=bench.device))
    yield Workload("causal_conv", f"{tokens} rows", call, 2 * x.nbytes, 0, peer, [x, taps])


def _stored_as(weight: Tensor, format: str) -> tuple[Matrix, int]:
    """The weight, or random codes of its shape, with their bytes."""
    if format == "16 bits":
        return weight, weight.nbytes
    stored = allocate(weight.shape, format, weight.device)
    stored.values.view(torch.uint8).random_(127)
    stored.scales.fill_(1e-3)
    return stored, stored.values.nbytes + stored.scales.nbytes


def _projections(bench: Bench) -> Iterator[Workload]:
    wide, narrow = bench.size(9728, 32), bench.size(2560, 64)
    few, many = ((1, 2), 17) if bench.toy else ((1, 8, 32), 4096)
    sizes = [(wide, narrow, (*few, many), ("16 bits", "fp8", "int8", "int4")), (narrow, wide, few, ("16 bits", "int4"))]
    for width, depth, counts, formats in sizes:
        weight = bench.random(width, depth, scale=0.02)
        for format, rows in itertools.product(formats, counts):
            (stored, size), x = _stored_as(weight, format), bench.random(rows, depth)
            call, peers = partial(TRITON.project, x, [stored]), {"F.linear, unquantised": partial(F.linear, x, weight)}
            label, flops = f"{rows} rows, {width} x {depth}, {format}", 2 * rows * weight.numel()
            yield Workload("project", label, call, size, flops, peers, [x] * (rows == many), rows in few)
    count, side, width = bench.size(4800, 4), bench.size(16, 2), bench.size(1024, 16)
    patches, filters, bias = (
        bench.random(count, 6 * side**2),
        bench.random(width, 3, 2, side, side),
        bench.random(width),
    )
    peers = {
        "F.linear": partial(lambda: F.linear(patches, filters.flatten(1), bias)),
        "Conv3d": partial(lambda: F.conv3d(patches.view(-1, *filters.shape[1:]), filters, bias, filters.shape[2:])),
    }
    embed, size = (
        partial(TRITON.patch_embed, patches, filters, bias),
        patches.nbytes + filters.nbytes + 2 * count * width,
    )
    yield Workload("patch_embed", f"{count} patches", embed, size, 2 * count * filters.numel(), peers, [filters], True)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def attention(bench: Bench) -> Iterator[Workload]:
    tokens = bench.size(8192, 16)
    for heads, kv_heads, dim, causal in ((32, 8, 128, True), (16, 2, 256, True), (16, 16, 64, False)):
        q, k, v = (bench.random(tokens, bench.size(count, 1), dim) for count in (heads, kv_heads, kv_heads))
        call = partial(TRITON.attention, q, k, v, Segments.of([tokens], device=bench.device), causal=causal)
        size, flops = 2 * (q.nbytes + k.nbytes), (2 if causal else 4) * tokens * q.numel()
        yield Workload(
            "attention",
            f"{tokens} rows, D {dim}",
            call,
            size,
            flops,
            {"SDPA": partial(_sdpa, q, k, v, causal)},
            [q, k, v],
        )
        if causal:
            yield from _paged_attention(bench, q.shape[1], k.shape[1], dim)


def _paged_attention(bench: Bench, heads: int, kv_heads: int, dim: int) -> Iterator[Workload]:
    context, chunk = bench.size(32_768, 32), bench.size(512, 16)
    k, v = (bench.random(context + chunk, kv_heads, dim) for _ in range(2))
    pages = Pages(*(x.view(-1, 16, kv_heads, dim).transpose(1, 2).contiguous() for x in (k, v)))
    steps = {  # For each sequence, its new tokens and all its tokens.
        f"decode on {context}": [(1, context)],
        f"verify 4 on {context}": [(4, context)],
        f"decode on {context} and a prompt of {chunk}": [(1, context), (chunk, chunk)],
    }
    for rows in (2,) if bench.toy else (8, 32):
        steps[f"{rows} x decode on {context // rows}"] = [(1, context // rows)] * rows
    for label, members in steps.items():
        new, lengths = zip(*members, strict=True)
        firsts = torch.tensor([0, *lengths[:-1]]).cumsum(0) // 16
        numbers = (firsts[:, None] + torch.arange(context // 16)).clamp(max=len(pages.keys) - 1)
        table = PageTable(*(x.to(bench.device, torch.int32) for x in (numbers, torch.tensor(lengths))))
        q = bench.random(sum(new), heads, dim)
        call = partial(TRITON.paged_attention, q, pages, table, Segments.of(new, device=bench.device))
        peers = {"SDPA, unmasked": partial(_sdpa, q, k[:context], v[:context], False)} if len(new) == 1 else {}
        size = 2 * sum(lengths) * k[0].nbytes
        yield Workload("paged_attention", f"{label}, D {dim}", call, size, 0, peers, brief=True)


def _grouped_experts(x: Tensor, gate_up: Tensor, down: Tensor, shares: Tensor, chosen: Tensor) -> Tensor:
    ids, order = chosen.flatten().sort()
    ends = torch.searchsorted(ids, torch.arange(len(down), device=x.device, dtype=ids.dtype), right=True).int()
    gate, up = F.grouped_mm(x[order // chosen.shape[1]], gate_up.mT, offs=ends).chunk(2, dim=1)
    results = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)[order.argsort()]
    return (results.unflatten(0, chosen.shape) * shares[..., None]).sum(1).to(x.dtype)


def _experts(bench: Bench) -> Iterator[Workload]:
    count, top_k, width, inner = bench.size(256, 2), bench.size(8, 1), bench.size(2048, 32), bench.size(512, 16)
    gate_up, down = bench.random(count, 2 * inner, width, scale=0.02), bench.random(count, width, inner, scale=0.02)
    weights = ExpertWeights(gate_up[:, :inner], gate_up[:, inner:], down)
    for tokens in (1, 2, 33) if bench.toy else (1, 8, 32, 4096):
        x, routing = bench.random(tokens, width), TRITON.route(bench.random(tokens, count), top_k)
        size, flops = len(routing[1].unique()) * 3 * down[0].nbytes, 6 * tokens * top_k * inner * width
        call = partial(TRITON.experts, x, weights, *routing)
        peers = {"F.grouped_mm": partial(_grouped_experts, x, gate_up, down, *routing)}
        yield Workload("experts", f"{tokens} rows", call, size, flops, peers, [x] * (tokens > 32), tokens <= 32)
    rows = bench.random(count * (rows_per_expert := bench.size(128, 4)), inner)
    counts = torch.full((count,), rows_per_expert, dtype=torch.int32, device=bench.device)
    peers = {"F.grouped_mm": partial(lambda: F.grouped_mm(rows, down.mT, offs=counts.cumsum(0).int()))}
    call = partial(TRITON.grouped_project, rows, down, counts)
    yield Workload(
        "grouped_project", f"{len(rows)} rows", call, down.nbytes, 2 * rows.numel() * width, peers, [rows, down]
    )


def _fla(name: str, inputs: Sequence[Tensor], **options: Any) -> Tensor:
    function = getattr(importlib.import_module("fla.ops.gated_delta_rule"), name)
    q, k, *rest = (x[None] for x in inputs)
    q, k = (x.repeat_interleave(rest[0].shape[2] // x.shape[2], 2) for x in (q, k))  # As transformers calls it.
    return function(q, k, *rest, use_qk_l2norm_in_kernel=True, **options)[0]


def _delta_rule(bench: Bench) -> Iterator[Workload]:
    heads, dim = bench.size(32, 2), bench.size(128, 16)
    pool = torch.zeros(2, heads, dim, dim, device=bench.device)
    states = States(pool, pool, *torch.arange(2, dtype=torch.int32, device=bench.device).chunk(2))
    for tokens in (1, bench.size(8192, 17)):
        q, k, v = (bench.random(tokens, count, dim) for count in (heads // 2, heads // 2, heads))
        inputs = [q, k, v, -bench.random(tokens, heads).float().abs(), bench.random(tokens, heads).sigmoid()]
        brief = tokens == 1
        call = partial(
            TRITON.delta_rule, *inputs, Segments.of([tokens], device=bench.device), states=states if brief else None
        )
        peer = partial(_fla, "chunk_gated_delta_rule", inputs)
        if brief:
            peer = partial(
                _fla, "fused_recurrent_gated_delta_rule", inputs, initial_state=pool[:1], output_final_state=True
            )
        peers = {"flash-linear-attention, q and k repeated first": peer} if importlib.util.find_spec("fla") else {}
        size = 2 * (q.nbytes + v.nbytes) + pool.nbytes * brief
        yield Workload(
            "delta_rule", f"{tokens} rows", call, size, 6 * v.numel() * dim, peers, inputs * (not brief), brief
        )


def _of_qwen4(bench: Bench) -> Iterator[Workload]:
    tokens, width, make = bench.size(4096, 2), bench.size(2560, 32), bench.random
    streams, x, label = make(tokens, 4, width), make(tokens, width), f"{tokens} rows"
    yield _memory_bound("stream_norm", label, streams, make(4 * width), 1e-6, trained=[streams])
    yield _memory_bound("read_streams", label, streams, make(tokens, 4, width), trained=[streams])
    yield _memory_bound("write_streams", label, streams, x, make(tokens, 4), trained=[x])
    length, budget, dim = bench.size(32_768, 32), bench.size(2048, 8), bench.size(128, 16)
    numbers = torch.arange(length, dtype=torch.int32, device=bench.device)
    table = PageTable(numbers[None, : length // 16], numbers.new_full((1,), length))
    raw, pooled = make(length // 16, 16, dim + dim // 2), make(length // 16, 4, dim)
    pages = Pages(*make(2, length // 16, 2, 16, 2 * dim))
    for count in (1, tokens):
        segments, label, brief = Segments.of([count], device=bench.device), f"{count} rows at {length}", count == 1
        k, angles, places = make(count, dim), make(count, dim // 4).float(), (raw, pooled, numbers[-count:], table)
        pool = partial(TRITON.pool_keys, k, angles.cos(), angles.sin(), make(dim), 1e-6, *places, segments, ratio=4)
        yield Workload("pool_keys", label, pool, 3 * k.nbytes, brief=brief)
        sizes = {"page_size": 16, "ratio": 4, "budget": budget}
        select = partial(TRITON.select_keys, make(count, 4, dim), pooled, table, segments, **sizes)
        yield Workload("select_keys", label, select, pooled.nbytes, 8 * count * pooled.numel(), brief=brief)
        q, slots = make(count, 24, 2 * dim), select()
        size = 2 * q.nbytes + 2 * pages.keys.nbytes * min(1, count * budget / length)
        attend = partial(TRITON.sparse_attention, q, pages, slots)
        yield Workload("sparse_attention", label, attend, size, 4 * budget * q.numel(), {}, [q] * (not brief), brief)


def workloads(bench: Bench) -> Iterator[Workload]:
    # The delta rule comes last, since flash-linear-attention's autotuning may use up the section's time.
    for make in (_projections, attention, _experts, _small_ops, _of_qwen4, _delta_rule):
        yield from make(bench)
