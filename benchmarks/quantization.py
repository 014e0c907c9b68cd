"""How far quantisation moves a trained model's predictions: zoo's recipes beside llama.cpp's, and the int8 cache.

Each is run with its inputs as they are, and rounded to 8 bits. zoo runs the files that llama.cpp's tools make.
"""

import ast
import re
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, TextIO

import click
import torch
from torch import Tensor

import zoo
from benchmarks.common.options import count_option
from tests import llama_cpp
from zoo.hub.locate import locate

Predictor = Callable[[list[int]], Tensor]  # T token ids -> logits [T, vocabulary]


def _prose(texts: Iterable[str]) -> str:
    """The long paragraphs of these texts, less their code and tables."""
    paragraphs = (paragraph for text in texts for paragraph in text.split("\n\n"))
    kept = (" ".join(text.split()) for text in paragraphs if len(text) > 200 and re.match("[A-Z][a-z]* ", text))
    return "\n\n".join(dict.fromkeys(kept))


def language_reference() -> str:
    """Python's language reference, which comes with Python."""
    return _prose(topics[name] for name in sorted(topics))


def library_docstrings() -> str:
    """The docstrings of the modules of Python's library, and of their functions and classes."""
    modules = (ast.parse(path.read_bytes()) for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    nodes = (node for module in modules for node in (module, *module.body))
    return _prose(
        ast.get_docstring(x) or "" for x in nodes if isinstance(x, ast.Module | ast.ClassDef | ast.FunctionDef)
    )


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
@click.option("--calibration", type=click.File(encoding="utf-8"), help="Other text.  [default: Python's docstrings]")
def main(name: str, text: TextIO | None, count: int, length: int, calibration: TextIO | None) -> None:
    """Report the KL divergence from the unquantised MODEL, which must be trained."""
    folder = locate(name, None, lambda config: None)
    unquantized, test_text = zoo.load(folder, device="cpu"), text.read() if text else language_reference()
    texts = passages(unquantized, test_text, count, length)
    exact = [zoo_predictor(unquantized)(ids).double().log_softmax(1) for ids in texts]
    paragraphs = (calibration.read() if calibration else library_docstrings()).split("\n\n")
    calibration_text = "\n\n".join(paragraph for paragraph in paragraphs if paragraph not in test_text)

    def measure(source: Path, **options: Any) -> tuple[float, float]:
        model = zoo.load(source, device="cpu", **options)
        size = sum(tensor.nbytes for tensor in model.state_dict().values())
        return size / 1e6, divergence(zoo_predictor(model), texts, exact)

    def report(label: str, source: Path, rounding: bool | None = None, **options: Any) -> None:
        """`rounding` is the `quantize_activations` of the second run."""
        (size, plain), (_, rounded) = (measure(source, quantize_activations=x, **options) for x in (False, rounding))
        click.echo(f"| {label} | {size:.2f} | {plain:.5f} | {rounded:.5f} | {rounded / plain - 1:+.1%} |")

    click.echo("| | Weights, MB | KL divergence | With rounded inputs | Growth |\n" + "| --- " * 5 + "|")
    for label, options in (("the int8 cache", {"cache_dtype": "int8"}), ("bfloat16", {"dtype": "bfloat16"})):
        click.echo("| Unquantised, with {} | {:.2f} | {:.5f} | | |".format(label, *measure(folder, **options)))
    for recipe in ("int8", "int4_plain", "int4"):
        report(f"zoo {recipe}", folder, recipe == "int8" or None, quantize=recipe)
    with tempfile.TemporaryDirectory() as scratch:
        zoo.load(folder, device="cpu", quantize="int4", calibration=calibration_text).save(Path(scratch, "calibrated"))
        report("zoo int4, calibrated", Path(scratch, "calibrated"))
        llama_cpp.convert([folder, "--outtype=bf16", f"--outfile={scratch}/bf16.gguf"])
        for kind in ("Q8_0", "Q4_0", "IQ4_NL", "Q4_K_M", "Q5_K_M"):
            llama_cpp.program("llama-quantize", f"{scratch}/bf16.gguf", path := Path(scratch, f"{kind}.gguf"), kind)
            report(f"llama.cpp's {kind}", path, kind == "Q8_0" or None)
