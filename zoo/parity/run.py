"""zoo's pass, and then transformers', with one model in memory at a time."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from zoo.loading.load import load
from zoo.model import Model
from zoo.parity.peer import Peer
from zoo.parity.report import Report, input_difference
from zoo.parity.samples import KEPT_LOGITS, Sample, Trace, choose
from zoo.tasks.layers import Layer

_logger = logging.getLogger("zoo")


@dataclass(frozen=True)
class Outcome:
    report: Report
    samples: Sequence[Sample]
    input_differences: Sequence[str]
    device: torch.device  # zoo's
    dtype: torch.dtype


def compare(peer: Peer, loading: Mapping[str, Any], texts: Sequence[str], images: Sequence[Image.Image]) -> Outcome:
    """Runs both models on zoo's inputs, so that their tokens line up even if the processors disagree."""
    _logger.info("Running zoo")
    rounding = None if loading.get("quantize") else False  # transformers runs a quantised checkpoint without it.
    model = load(peer.folder, quantize_activations=rounding, **loading)
    config, device, dtype = model.config, model.device, model.dtype
    samples = choose(config, model._reader, texts, images)
    inputs = [model.processor([sample.prompt], raw=isinstance(sample.prompt, str)) for sample in samples]
    traces = [_trace(model, keywords) for keywords in inputs]
    del model
    gc.collect()
    torch.cuda.empty_cache()

    _logger.info("Running transformers")
    per_prompt = map(input_difference, inputs, peer.inputs(samples, loading.get("max_pixels")))
    differences = [f"in prompt {number}, {difference}" for number, difference in enumerate(per_prompt, 1) if difference]
    report = Report.of(zip(traces, peer.traces(config, inputs), strict=True))
    return Outcome(report, samples, differences, device, dtype)


def _trace(model: Model, keywords: Mapping[str, Tensor]) -> Trace:
    layers: list[Layer] = ["embed", *range(len(model.layers)), "final"]
    out = model(**keywords, capture=layers, logits_to_keep=min(KEPT_LOGITS, keywords["input_ids"].shape[1]))
    return Trace({str(layer): out.captured[layer][0].flatten(1).cpu() for layer in layers}, out.logits[0].cpu())
