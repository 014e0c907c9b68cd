"""The section on a whole model, with random weights that are made on the device."""

import gc
import time
from collections.abc import Iterator
from typing import Any

import torch

import zoo
from scripts.contenders import Generator, of_peer, of_zoo
from scripts.gpu_report.configs import config_of
from scripts.gpu_report.kernels import row, table
from scripts.gpu_report.timing import Bench
from scripts.measure import token_bytes, token_rate


def _peer(config: dict[str, Any], bench: Bench) -> Any:
    import transformers

    with torch.device("meta"):
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForImageTextToText.from_config(settings, dtype=bench.dtype)
    model.to_empty(device=bench.device).eval().requires_grad_(False)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.uniform_(0, 1) if tensor.dim() == 1 else tensor.normal_(std=0.02)
    return model


def _speeds(generate: Generator, bench: Bench, prompt: int, count: int) -> tuple[float, float]:
    """Tokens a second in prefill and in decode, each after a run of the same shape."""
    ids = torch.randint(8, 64, (prompt,)).tolist()
    for _ in range(bench.size(2, 1)):
        start = time.perf_counter()
        prefill = prompt / (generate(ids, 1)[0] - start)
    for _ in range(bench.size(2, 1)):
        times = generate(ids[:16], count)
    return prefill, token_rate(times)


def whole(bench: Bench, name: str) -> Iterator[str]:
    config, bandwidth, prompt, count = (
        config_of(name, bench.toy),
        bench.bandwidth,
        bench.size(2048, 4),
        bench.size(48, 3),
    )
    torch.manual_seed(0)
    model = zoo.from_config(config, device=bench.device, dtype=bench.dtype, kernels="triton", prefix_memory=0)
    size = token_bytes(model.network)

    def line(label: str, generate: Generator) -> str:
        prefill, decode = _speeds(generate, bench, prompt, count)
        return row(label, f"{prefill:,.0f}", f"{decode:,.1f}", f"{decode * size / bandwidth:.0%}")

    def replies() -> list[zoo.Reply]:
        prompts = [list(range(8, 9 + length)) for length in range(bench.size(4, 1))]
        return model.generate_batch(prompts, max_tokens=count, temperature=1, seed=0, ignore_eos=True, logprobs=True)

    yield f"A token reads {size / 1e9:.2f} GB, and the device reads {bandwidth / 1e9:,.0f} GB/s.\n"
    yield table("", f"Prefill of {prompt}, tokens/s", "Decode, tokens/s", "Share of bandwidth")
    yield line("zoo", of_zoo(model))
    graphed = replies()
    with model.layers[0].register_forward_hook(lambda *_: None):  # A hook makes every step eager.
        yield line("zoo, eager", of_zoo(model))
        eager = replies()
    same = [(a.tokens, a.logprobs) == (b.tokens, b.logprobs) for a, b in zip(graphed, eager, strict=True)]
    yield row("Graph decode equals eager, to the bit", "", "", "ok" if all(same) else "FAILED")
    model = None  # type: ignore[assignment]
    gc.collect()
    torch.cuda.empty_cache()
    yield line("transformers", of_peer(_peer(config, bench)))
