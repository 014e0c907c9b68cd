"""How far int8 and int4 move a trained model's predictions, beside llama.cpp's Q8_0 and Q4_0.

python -m scripts.benchmark_quality SmolLM2-135M
"""

import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import TextIO

import click
import torch
from torch import Tensor

import zoo
from zoo.hub.locate import locate

Predictor = Callable[[list[int]], Tensor]  # a row of logits for each id


def prose() -> str:
    """The paragraphs of Python's language reference, which comes with Python, less its code and tables."""
    paragraphs = (text for name in sorted(topics) for text in topics[name].split("\n\n"))
    kept = (" ".join(text.split()) for text in paragraphs if len(text) > 200 and re.match("[A-Z][a-z]* ", text))
    return "\n\n".join(dict.fromkeys(kept))


def passages(model: zoo.Model, text: str, count: int, length: int) -> list[list[int]]:
    ids = model.processor.encode(text)
    if len(ids) < count * length:
        raise click.ClickException(f"the text has {len(ids):,} tokens, and {count * length:,} are needed")
    return [ids[start : start + length] for start in range(0, len(ids), len(ids) // count)][:count]


def of_zoo(model: zoo.Model, chunk: int | None = None) -> Predictor:
    """Reading `chunk` tokens at a time, since few rows and many take different kernels."""

    def predict(ids: list[int]) -> Tensor:
        cache = model.new_cache()
        return torch.cat(
            [model(part[None], cache=cache).logits[0] for part in torch.tensor(ids).split(chunk or len(ids))]
        )

    return predict


def divergence(predict: Predictor, texts: Sequence[list[int]], exact: Sequence[Tensor]) -> float:
    """The mean over tokens of KL(exact || predicted), in nats. `exact` holds log-probabilities."""
    each = [
        (own.exp() * (own - predict(ids).double().log_softmax(1))).sum(1) for ids, own in zip(texts, exact, strict=True)
    ]
    return float(torch.cat(each).mean())


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--text", type=click.File(encoding="utf-8"), help="English text.  [default: Python's language reference]")
@click.option("--passages", "count", default=8, type=click.IntRange(1), show_default=True)
@click.option("--length", default=256, type=click.IntRange(1), show_default=True)
def main(name: str, text: TextIO | None, count: int, length: int) -> None:
    from scripts import llama_peer

    folder = locate(name, None, lambda config: None)
    plain = zoo.load(folder, device="cpu")
    texts = passages(plain, text.read() if text else prose(), count, length)
    exact = [of_zoo(plain)(ids).double().log_softmax(1) for ids in texts]

    def report(label: str, size: int, predictors: Sequence[Predictor]) -> None:
        figures = " | ".join(f"{divergence(predict, texts, exact):.5f}" for predict in predictors)
        click.echo(f"| {label} | {size / 1e6:.2f} | {figures} |")

    def of_peer(runner: llama_peer.Runner, chunk: int) -> Predictor:
        def predict(ids: list[int]) -> Tensor:
            runner.cut(0)
            return torch.cat([runner.logits(ids[i : i + chunk], chunk).clone() for i in range(0, len(ids), chunk)])

        return predict

    click.echo("| | Weights, MB | KL, whole passages | KL, token by token |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        source = llama_peer.write(folder, Path(scratch, "bf16.gguf"))
        for ours, theirs in (("int8", "Q8_0"), ("int4", "Q4_0")):
            model = zoo.load(folder, device="cpu", quantize=ours)
            size = sum(tensor.nbytes for tensor in model.state_dict().values())
            report(f"zoo {ours}", size, [of_zoo(model), of_zoo(model, 1)])
            runner = llama_peer.Runner(path := llama_peer.quantise(source, theirs), length)
            report(f"llama.cpp {theirs}", llama_peer.tensor_bytes(path), [of_peer(runner, length), of_peer(runner, 1)])
        runner = llama_peer.Runner(source, length)  # Shows that the GGUF holds the same model.
        report("llama.cpp bf16", llama_peer.tensor_bytes(source), [of_peer(runner, length), of_peer(runner, 1)])


if __name__ == "__main__":
    main()
