"""How far int8 and int4 move a trained model's predictions, beside llama.cpp's Q8_0 and Q4_0."""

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
from benchmarks.common.options import count_option
from zoo.hub.locate import locate

Predictor = Callable[[list[int]], Tensor]  # T token ids -> logits [T, vocabulary]


def language_reference() -> str:
    """The paragraphs of Python's language reference, which comes with Python, less its code and tables."""
    paragraphs = (text for name in sorted(topics) for text in topics[name].split("\n\n"))
    kept = (" ".join(text.split()) for text in paragraphs if len(text) > 200 and re.match("[A-Z][a-z]* ", text))
    return "\n\n".join(dict.fromkeys(kept))


def passages(model: zoo.Model, text: str, count: int, length: int) -> list[list[int]]:
    """`count` passages of `length` tokens, spread evenly over the text."""
    ids = model.processor.encode(text)
    if len(ids) < count * length:
        raise click.ClickException(f"the text has {len(ids):,} tokens, and {count * length:,} are needed")
    return [ids[start : start + length] for start in range(0, len(ids), len(ids) // count)][:count]


def zoo_predictor(model: zoo.Model, chunk: int | None = None) -> Predictor:
    """It reads `chunk` tokens per pass, or all at once. Decode and prefill use different kernels, so both are tried."""

    def predict(ids: list[int]) -> Tensor:
        cache = model.new_cache()
        return torch.cat(
            [model(part[None], cache=cache).logits[0] for part in torch.tensor(ids).split(chunk or len(ids))]
        )

    return predict


def divergence(predict: Predictor, texts: Sequence[list[int]], exact: Sequence[Tensor]) -> float:
    """The mean over tokens of KL(exact || predicted), in nats. `exact` holds log-probabilities."""
    per_token = [
        (logprobs.exp() * (logprobs - predict(ids).double().log_softmax(1))).sum(1)
        for ids, logprobs in zip(texts, exact, strict=True)
    ]
    return float(torch.cat(per_token).mean())


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--text", type=click.File(encoding="utf-8"), help="English text.  [default: Python's language reference]")
@click.option("--passages", "count", default=8, type=click.IntRange(1), show_default=True)
@count_option("--length", 256)
def main(name: str, text: TextIO | None, count: int, length: int) -> None:
    """Report the KL divergence from the unquantised MODEL, which must be trained."""
    from benchmarks.common import llama_runner

    folder = locate(name, None, lambda config: None)
    unquantized = zoo.load(folder, device="cpu")
    texts = passages(unquantized, text.read() if text else language_reference(), count, length)
    exact = [zoo_predictor(unquantized)(ids).double().log_softmax(1) for ids in texts]

    def report(label: str, size: int, predictors: Sequence[Predictor]) -> None:
        figures = " | ".join(f"{divergence(predict, texts, exact):.5f}" for predict in predictors)
        click.echo(f"| {label} | {size / 1e6:.2f} | {figures} |")

    def llama_predictor(runner: llama_runner.Runner, chunk: int) -> Predictor:
        def predict(ids: list[int]) -> Tensor:
            runner.truncate(0)
            return torch.cat([runner.logits(ids[i : i + chunk], chunk).clone() for i in range(0, len(ids), chunk)])

        return predict

    click.echo("| | Weights, MB | KL, whole passages | KL, token by token |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        bf16_gguf = llama_runner.write_gguf(folder, Path(scratch, "bf16.gguf"))
        for format, gguf_type in (("int8", "Q8_0"), ("int4", "Q4_0")):
            model = zoo.load(folder, device="cpu", quantize=format)
            size = sum(tensor.nbytes for tensor in model.state_dict().values())
            report(f"zoo {format}", size, [zoo_predictor(model), zoo_predictor(model, 1)])
            runner = llama_runner.Runner(path := llama_runner.quantize(bf16_gguf, gguf_type), length)
            report(
                f"llama.cpp {gguf_type}",
                llama_runner.tensor_bytes(path),
                [llama_predictor(runner, length), llama_predictor(runner, 1)],
            )
        runner = llama_runner.Runner(bf16_gguf, length)  # A control: the unquantised GGUF should hardly diverge.
        report(
            "llama.cpp bf16",
            llama_runner.tensor_bytes(bf16_gguf),
            [llama_predictor(runner, length), llama_predictor(runner, 1)],
        )
