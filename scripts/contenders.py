"""zoo and transformers behind one interface, and the speeds of whatever has it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import zoo
from scripts.measure import Figures, peak_memory, token_rate

ZOO, PEER_BF16, PEER_FP32 = "zoo", "transformers bf16", "transformers fp32"
_SHORT_PROMPT = 16

# Generates this many greedy tokens after these ids, and gives the time at which each was ready.
Generator = Callable[[list[int], int], list[float]]


def of_zoo(model: zoo.Model) -> Generator:
    return lambda ids, count: [
        time.perf_counter() for _ in model.stream(ids, max_tokens=count, temperature=0, ignore_eos=True)
    ]


class _Clock:
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # The first call announced the prompt.


def load_peer(folder: Path, dtype: torch.dtype, **options: Any) -> Any:
    import transformers

    vision = zoo.models.Config.read(folder).vision
    kind = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=dtype, **options).eval()


def of_peer(model: Any) -> Generator:
    def generate(ids: list[int], count: int) -> list[float]:
        clock, inputs = _Clock(), torch.tensor([ids], device=model.device)
        mask = torch.ones_like(inputs)
        model.generate(
            inputs,
            attention_mask=mask,
            max_new_tokens=count,
            eos_token_id=[],
            pad_token_id=0,
            do_sample=False,
            streamer=clock,
        )
        return clock.times

    return generate


def speeds(generate: Generator, folder: Path, prompt_tokens: int | None, new_tokens: int) -> Figures:
    generator = torch.Generator().manual_seed(0)
    vocabulary = zoo.models.Config.read(folder).vocab_size

    def prompt(length: int) -> list[int]:
        return torch.randint(vocabulary // 2, (length,), generator=generator).tolist()

    generate(prompt(prompt_tokens or _SHORT_PROMPT), 3)  # Touches the weights and compiles the kernels.
    figures = {}
    if prompt_tokens:
        ids, start = prompt(prompt_tokens), time.perf_counter()
        figures["prefill"] = prompt_tokens / (generate(ids, 1)[0] - start)
    generate(prompt(_SHORT_PROMPT), 3)  # Each side prepares its step once for a range of lengths.
    times = generate(prompt(_SHORT_PROMPT), new_tokens + 1)
    return figures | {"decode": token_rate(times), "memory": peak_memory()}
