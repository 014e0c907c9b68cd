"""The section on a whole model, with random weights that are made on the device."""

import gc
import time
from collections.abc import Iterator
from typing import Any

import torch

import zoo
from benchmarks.common.contenders import TimedGenerator, transformers_generator, zoo_generator
from benchmarks.common.measure import token_bytes, token_rate
from benchmarks.gpu.configs import config_of
from benchmarks.gpu.kernels import row, table
from benchmarks.gpu.timing import Bench


def _random_transformers_model(config: dict[str, Any], bench: Bench) -> Any:
    import transformers

    with torch.device("meta"):
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForImageTextToText.from_config(settings, dtype=bench.dtype)
    model.to_empty(device=bench.device).eval().requires_grad_(False)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.uniform_(0, 1) if tensor.dim() == 1 else tensor.normal_(std=0.02)
    return model


def _speeds(generate: TimedGenerator, bench: Bench, prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
    """Tokens a second in prefill and in decode, each after a run of the same shape."""
    ids = torch.randint(8, 64, (prompt_tokens,)).tolist()
    for _ in range(bench.size(2, 1)):
        start = time.perf_counter()
        prefill = prompt_tokens / (generate(ids, 1)[0] - start)
    for _ in range(bench.size(2, 1)):
        times = generate(ids[:16], new_tokens)
    return prefill, token_rate(times)


def whole_model(bench: Bench, name: str) -> Iterator[str]:
    config = config_of(name, bench.toy)
    bandwidth = bench.bandwidth
    prompt_tokens = bench.size(2048, 4)
    new_tokens = bench.size(48, 3)
    torch.manual_seed(0)
    model = zoo.from_config(config, device=bench.device, dtype=bench.dtype, kernels="triton", prefix_memory=0)
    bytes_per_token = token_bytes(model.network)

    def speed_row(label: str, generate: TimedGenerator) -> str:
        prefill, decode = _speeds(generate, bench, prompt_tokens, new_tokens)
        return row(label, f"{prefill:,.0f}", f"{decode:,.1f}", f"{decode * bytes_per_token / bandwidth:.0%}")

    def replies() -> list[zoo.Reply]:
        prompts = [list(range(8, 9 + length)) for length in range(bench.size(4, 1))]
        return model.generate_batch(
            prompts, max_tokens=new_tokens, temperature=1, seed=0, ignore_eos=True, logprobs=True
        )

    yield f"A token reads {bytes_per_token / 1e9:.2f} GB, and the device reads {bandwidth / 1e9:,.0f} GB/s.\n"
    yield table("", f"Prefill of {prompt_tokens}, tokens/s", "Decode, tokens/s", "Share of bandwidth")
    yield speed_row("zoo", zoo_generator(model))
    graphed = replies()
    with model.layers[0].register_forward_hook(lambda *_: None):  # A hook makes every step eager.
        yield speed_row("zoo, eager", zoo_generator(model))
        eager = replies()
    same = [(a.tokens, a.logprobs) == (b.tokens, b.logprobs) for a, b in zip(graphed, eager, strict=True)]
    yield row("Graph decode equals eager, to the bit", "", "", "ok" if all(same) else "FAILED")
    # Free zoo's weights, since the card may not hold both models.
    model = None  # type: ignore[assignment]
    gc.collect()
    torch.cuda.empty_cache()
    yield speed_row("transformers", transformers_generator(_random_transformers_model(config, bench)))
