"""The section on a whole model, with random weights that are made on the device."""

import gc
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

import zoo
from benchmarks.common.contenders import TimedGenerator, transformers_generator, zoo_generator
from benchmarks.common.measure import token_bytes, token_rate
from benchmarks.gpu.configs import config_of
from benchmarks.gpu.kernels import attempt, row, table
from benchmarks.gpu.timing import Bench
from zoo.engine.warm_up import made_up_row, scratch_sequences
from zoo.kernels.quantized import allocate
from zoo.loading.recipes import choose_formats
from zoo.models.layers.weights import declared_weights, set_weight, weight_of
from zoo.sampling.settings import SamplingParams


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


def _steps(bench: Bench) -> dict[str, list[tuple[int, int]]]:
    """For each sequence of a step, the tokens that it has and the tokens that it adds."""
    short, long, chunk = bench.size(1024, 2), bench.size(32_768, 40), bench.size(2048, 9)
    batches = {f"Decode of {rows} after {short}": [(short, 1)] * rows for rows in ((1, 2) if bench.toy else (1, 8, 32))}
    return batches | {
        f"Decode of 1 after {long}": [(long, 1)],
        f"Verify 4 tokens after {long}": [(long, 4)],
        f"Decode of 1 after {long}, mixed with a prompt of {chunk}": [(long, 1), (0, chunk)],
    }


def _step_seconds(model: zoo.Model, bench: Bench, members: Sequence[tuple[int, int]]) -> float:
    """From the host's preparation to the sampled tokens, on a cache of zeros that no prefill has to fill."""
    engine, usual = model._driver.engine, SamplingParams(temperature=0.7, top_k=20, top_p=0.95)
    decodes, times = all(past for past, _ in members), []
    with scratch_sequences(engine.pool, len(members)) as sequences:
        engine.watcher.expect_change()
        engine.notice_changes()
        assert engine.runner.recordings.active or bench.device.type != "cuda"
        rows = []
        for sequence, (past, count) in zip(sequences, members, strict=True):
            engine.pool.reserve(sequence, past)
            engine.pool.advance(sequence, past)
            engine.pool.reserve(sequence, count)
            ids = torch.randint(8, engine.runner.vocab_size, (count,)).tolist()
            rows.append(made_up_row(engine, sequence, ids, usual, decodes))
        for tensor in (*engine.pool.pages.tensors, *engine.pool.states.tensors):
            tensor.zero_()
        for _ in range(bench.size(7, 1)):
            start = time.perf_counter()
            engine.runner.run(rows, decodes).wait()
            times.append(time.perf_counter() - start)
    if not times:
        raise MemoryError("the cache has no room for this step")
    return statistics.median(times)


def _make_int4(model: zoo.Model) -> None:
    """Give the weights that `quantize="int4"` would round random codes, which takes no time."""
    formats = choose_formats(model.network, "int4")
    for full_name, owner, name, _ in list(declared_weights(model.network)):
        if format := formats.get(full_name):
            weight = allocate(weight_of(owner, name).shape, format, model.device)
            weight.values.view(torch.uint8).random_(256)
            # The last bits of the others' scales put their zeros in the middle.
            weight.scales.fill_(2.0**-12 if format == "int8" else 2.0 ** -(4 + int(format[-1])) * (1 + 1 / 32))
            set_weight(owner, name, weight)


def _step_rows(model: zoo.Model, bench: Bench, storage: str) -> Iterator[str]:
    floor = token_bytes(model.network) / bench.bandwidth
    for label, members in _steps(bench).items():
        seconds = attempt(partial(_step_seconds, model, bench, members))
        if isinstance(seconds, str):
            yield row(label, storage, f"FAILED: {seconds}", "")
        else:
            yield row(label, storage, f"{seconds * 1e3:.2f}", f"{floor / seconds:.0%}" * (len(members) == 1))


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
    yield (speeds := table("", f"Prefill of {prompt_tokens}, tokens/s", "Decode, tokens/s", "Share of bandwidth"))
    yield speed_row("zoo", zoo_generator(model))
    graphed = replies()
    with model.layers[0].register_forward_hook(lambda *_: None):  # A hook makes every step eager.
        yield speed_row("zoo, eager", zoo_generator(model))
        eager = replies()
    same = [(a.tokens, a.logprobs) == (b.tokens, b.logprobs) for a, b in zip(graphed, eager, strict=True)]
    yield row("Graph decode equals eager, to the bit", "", "", "ok" if all(same) else "FAILED")
    yield "\n" + table("Step", "Weights", "Milliseconds", "Share of bandwidth that the weights take")
    yield from _step_rows(model, bench, "16 bits")
    _make_int4(model)
    yield from _step_rows(model, bench, "int4")
    # Free zoo's weights, since the card may not hold both models.
    model = None  # type: ignore[assignment]
    gc.collect()
    torch.cuda.empty_cache()
    yield "\n" + speeds
    yield speed_row("transformers", transformers_generator(_random_transformers_model(config, bench)))
