"""Greedy generation in zoo and in transformers behind one interface, and its prefill and decode speeds."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import zoo
from benchmarks.common.measure import Figures, token_rate
from tests.process_memory import peak_memory
from zoo.engine.cheap_head import STEPS_BEFORE_COPYING

ZOO, ZOO_BF16 = "zoo", "zoo bf16"
TRANSFORMERS_BF16, TRANSFORMERS_FP32 = "transformers bf16", "transformers fp32"
SHORT_PROMPT_TOKENS = 16

# (prompt ids, count) -> the `time.perf_counter()` at which each of `count` greedy tokens was ready.
TimedGenerator = Callable[[list[int], int], list[float]]


def zoo_generator(model: zoo.Model, *, streams: bool = False) -> TimedGenerator:
    """The steps of `generate`, or those of `stream`, each of which first looks whether the caller changed the model."""

    def generate(ids: list[int], count: int) -> list[float]:
        options: Any = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
        return [time.perf_counter() for _ in model._pieces(ids, None, None, options, for_user=streams)]

    return generate


def warm_up(generate: TimedGenerator) -> None:
    """Enough steps for every kernel to be compiled, and for a CPU to have made its shortlist of the head."""
    generate([1] * SHORT_PROMPT_TOKENS, STEPS_BEFORE_COPYING + 3)


class _TimingStreamer:
    """A streamer for transformers' `generate` that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # `generate` passes the prompt to `put` before any new token.


def transformers_generator(model: Any) -> TimedGenerator:
    def generate(ids: list[int], count: int) -> list[float]:
        streamer, inputs = _TimingStreamer(), torch.tensor([ids], device=model.device)
        mask = torch.ones_like(inputs)
        model.generate(
            inputs,
            attention_mask=mask,
            max_new_tokens=count,
            eos_token_id=[],
            pad_token_id=0,
            do_sample=False,
            streamer=streamer,
        )
        return streamer.times

    return generate


def measure_generation(generate: TimedGenerator, folder: Path, prompt_tokens: int | None, new_tokens: int) -> Figures:
    """Decode and prefill in tokens a second, and peak memory in bytes. Without `prompt_tokens`, no prefill."""
    generator = torch.Generator().manual_seed(0)
    vocab_size = zoo.models.Config.read(folder).vocab_size

    def prompt(length: int) -> list[int]:
        return torch.randint(vocab_size // 2, (length,), generator=generator).tolist()

    generate(prompt(prompt_tokens or SHORT_PROMPT_TOKENS), 3)  # Touches the weights and compiles the kernels.
    figures = {}
    if prompt_tokens:
        ids, start = prompt(prompt_tokens), time.perf_counter()
        figures["prefill"] = prompt_tokens / (generate(ids, 1)[0] - start)
    generate(prompt(SHORT_PROMPT_TOKENS), 3)  # Warm up the decode step at the lengths that are timed next.
    times = generate(prompt(SHORT_PROMPT_TOKENS), new_tokens + 1)
    return figures | {"decode": token_rate(times), "memory": peak_memory()}
