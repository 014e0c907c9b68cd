"""The other side of the comparison. This is the only module of zoo that imports transformers."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.cache.store import is_out_of_memory
from zoo.errors import CheckpointError, ZooError
from zoo.models.config import Config
from zoo.parity.samples import KEPT_LOGITS, Sample, Trace

_LOCAL = {"local_files_only": True, "trust_remote_code": False}


@dataclass(frozen=True)
class Peer:
    folder: Path
    device: torch.device
    dtype: torch.dtype

    def inputs(self, samples: Sequence[Sample], max_pixels: int | None) -> list[Mapping[str, Tensor]]:
        """Returns what transformers' own tokenizer, template and image processor make of each sample."""
        import transformers

        if isinstance(samples[0].prompt[0], int):
            return [{"input_ids": torch.tensor([sample.prompt])} for sample in samples]
        with _explained("prepare the prompts"):
            if not any(sample.images for sample in samples):
                tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, **_LOCAL)
                if isinstance(samples[0].prompt, str) or tokenizer.chat_template:
                    return [_tokenise(tokenizer, tokenizer.chat_template, sample, {}) for sample in samples]
            processor = transformers.AutoProcessor.from_pretrained(self.folder, **_LOCAL)
            sizes = {}
            if max_pixels is not None:
                min_pixels = min(processor.image_processor.size["shortest_edge"], max_pixels)
                sizes = {"size": {"shortest_edge": min_pixels, "longest_edge": max_pixels}}
            template = processor.chat_template or processor.tokenizer.chat_template
            media = [{"images": list(sample.images), **sizes} if sample.images else {} for sample in samples]
            return [_tokenise(processor, template, *pair) for pair in zip(samples, media, strict=True)]

    def traces(self, config: Config, inputs: Sequence[Mapping[str, Tensor]]) -> Iterator[Trace]:
        """Runs transformers' model, cut to as many blocks as `config` has, and yields a trace for each input."""
        with _explained("load this checkpoint"):
            model = self._load(config)
        last: list[Tensor] = []  # hidden_states has the final norm's output in place of the last block's.
        model.get_decoder().layers[-1].register_forward_hook(lambda block, args, out: last.append(out.clone()))
        names = ["embed", *map(str, range(config.num_hidden_layers)), "final"]
        for keywords in inputs:
            with _explained("run this checkpoint"), torch.no_grad():
                moved = {name: tensor.to(self.device) for name, tensor in keywords.items()}
                out = model(**moved, output_hidden_states=True, use_cache=False, logits_to_keep=KEPT_LOGITS)
            states = [*out.hidden_states[:-1], last.pop(), out.hidden_states[-1]]
            yield Trace({name: state[0].cpu() for name, state in zip(names, states, strict=True)}, out.logits[0].cpu())

    def _load(self, config: Config) -> Any:
        import transformers

        peer_config = transformers.AutoConfig.from_pretrained(self.folder, **_LOCAL)
        text_config = peer_config.get_text_config()
        text_config.num_hidden_layers = config.num_hidden_layers
        if getattr(text_config, "layer_types", None):
            text_config.layer_types = text_config.layer_types[: config.num_hidden_layers]
        if config.fp8:  # Its FP8 kernels round the activations too, which zoo does not.
            peer_config.quantization_config = {**peer_config.quantization_config, "dequantize": True}
        multimodal = hasattr(peer_config, "vision_config")
        auto_class = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
        model, loading_info = auto_class.from_pretrained(
            self.folder, config=peer_config, dtype=self.dtype, use_safetensors=True, output_loading_info=True, **_LOCAL
        )
        if missing := sorted(name for name in loading_info["missing_keys"] if config.vision or "visual." not in name):
            raise CheckpointError(
                f"transformers finds no weights for {missing[0]} ({len(missing)} in all) and would make them up; "
                "write the checkpoint under the published names with zoo.load(...).save(folder)"
            )
        return model.to(self.device).eval()


def _tokenise(processor: Any, template: str | None, sample: Sample, media: Mapping[str, Any]) -> Mapping[str, Tensor]:
    if isinstance(sample.prompt, str):
        return processor(text=[sample.prompt], return_tensors="pt")
    text = processor.apply_chat_template(
        sample.prompt, chat_template=template, tokenize=False, add_generation_prompt=True
    )
    return processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except ZooError:
        raise
    except Exception as error:  # The library has no base class for what it raises.
        reason = str(error).strip().partition("\n")[0]
        oom = is_out_of_memory(error)
        advice = "use --num-layers or --peer-dtype bfloat16" if oom else "check its files, or upgrade transformers"
        raise CheckpointError(f"transformers cannot {action} ({type(error).__name__}: {reason}); {advice}") from error
