"""Reranking documents for one query on the CPU, beside Qwen3-Reranker's published recipe in transformers."""

import json
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import torch

import zoo
from benchmarks.common.contenders import TRANSFORMERS_BF16, TRANSFORMERS_FP32, ZOO, ZOO_BF16
from benchmarks.common.measure import Figures, describe_machine, run_contenders
from benchmarks.common.options import contender_option, count_option, folder_argument
from tests.oracle import load_transformers
from tests.process_memory import peak_memory
from tests.retrieval.recipes import rerank_texts

QUERY = "How does the weather in the mountains change the water level of a river in spring?"
WORDS = [*QUERY.lower().rstrip("?").split(), "snow", "rain", "valley", "melts", "and", "slowly", "town", "bridge"]
TUNED = ", last logits only"

Rerank = Callable[[Sequence[str]], torch.Tensor]


def _documents(count: int, words: int) -> list[str]:
    """Passages of a half to one and a half times `words` words, each of which is a token."""
    generator = random.Random(0)
    lengths = (generator.randint(-(-words // 2), words * 3 // 2) for _ in range(count))
    return [" ".join(generator.choices(WORDS, k=length)) for length in lengths]


def _reranker(contender: str, folder: Path, batch_size: int) -> Rerank:
    if contender in (ZOO, ZOO_BF16):
        model = zoo.load(folder, device="cpu", dtype=torch.bfloat16 if contender == ZOO_BF16 else None)
        return lambda documents: model.rerank(QUERY, documents, recipe="qwen")

    import transformers

    peer = load_transformers(folder, torch.bfloat16 if contender.startswith(TRANSFORMERS_BF16) else torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    kept_logits = int(contender.endswith(TUNED))

    def rerank(documents: Sequence[str]) -> torch.Tensor:
        batches = (documents[start : start + batch_size] for start in range(0, len(documents), batch_size))
        return torch.cat([rerank_texts(peer, tokenizer, QUERY, batch, kept_logits=kept_logits) for batch in batches])

    return rerank


def _measure(rerank: Rerank, documents: Sequence[str]) -> Figures:
    rerank(documents[:8])  # Touches the weights and compiles the kernels.
    start = time.perf_counter()
    scores = rerank(documents)
    return {"seconds": time.perf_counter() - start, "memory": peak_memory(), "score": float(scores.float().mean())}


@click.command()
@folder_argument
@count_option("--rounds", 3)
@count_option("--documents", 64)
@count_option("--words", 100, "The mean length of a document.")
@count_option("--batch-size", 8, "Documents in one of transformers' passes.")
@contender_option
@torch.no_grad()
def main(folder: Path, rounds: int, documents: int, words: int, batch_size: int, contender: str | None) -> None:
    """Benchmark the text checkpoint in FOLDER. Figures are medians over the rounds, with tokenising."""
    if contender:
        click.echo(json.dumps(_measure(_reranker(contender, folder, batch_size), _documents(documents, words))))
        return
    arguments = [str(folder), f"--documents={documents}", f"--words={words}", f"--batch-size={batch_size}"]
    figures = run_contenders("reranking", arguments, [ZOO, ZOO_BF16, TRANSFORMERS_BF16, TRANSFORMERS_FP32], rounds)
    ours, theirs = (
        min(pair, key=lambda name: figures[name]["seconds"])
        for pair in ((ZOO, ZOO_BF16), (TRANSFORMERS_BF16, TRANSFORMERS_FP32))
    )
    figures |= run_contenders("reranking", arguments, [theirs + TUNED], rounds)
    click.echo(f"{folder.name} on {describe_machine()}\n")
    click.echo("| | Seconds | Peak memory, GB | Mean score |\n| --- | --- | --- | --- |")
    for name, row in figures.items():
        click.echo(f"| {name} | {row['seconds']:.2f} | {row['memory'] / 1e9:.2f} | {row['score']:.4f} |")
    click.echo()
    for peer in (theirs, theirs + TUNED):
        click.echo(f"{ours} has {figures[peer]['seconds'] / figures[ours]['seconds']:.2f}x the speed of {peer}")
