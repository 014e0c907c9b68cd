"""What transformers' Trainer does differently with a zoo model: it saves and resumes through zoo.

Trainer saves any model that is not transformers' or peft's as a bare state dict, and offers a model no hook. So the
first Trainer that is given a zoo model has a few of its class's methods wrapped. With other models they do as before.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from zoo.errors import InputError
from zoo.inputs.processor import Processor
from zoo.loading.resuming import restore
from zoo.model import Model

Method = Callable[..., Any]


def _train(model: Model, original: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuses, before any step, what would train wrongly or could not be saved."""
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.args.n_gpu > 1:
        raise InputError(
            "Trainer cannot run a zoo model under FSDP, DeepSpeed or DataParallel; show it one GPU, or use fully_shard"
        )
    if trainer.label_smoother and not model.config.classifier:
        raise InputError("label_smoothing_factor is not supported, since Trainer would not shift the labels")
    if trainer.args.neftune_noise_alpha:
        raise InputError("neftune_noise_alpha is not supported, since Trainer's noise needs padded embeddings")
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not trained:
        raise InputError("every weight is frozen; call add_lora(), unfreeze_adapter() or requires_grad_() first")
    if adapter := model._current_adapter():
        saved = set(map(id, adapter.parameters()))
        if lost := [name for name, parameter in trained.items() if id(parameter) not in saved]:
            raise InputError(f"a checkpoint holds the adapter alone, and would lose {lost[0]}; use modules_to_save")
    # DDP's first broadcast would copy every mapped weight, and the adapter would no longer know its base.
    model._ddp_ignores_frozen_weights = bool(adapter)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        model._ddp_ignores_frozen_weights = False


def _prediction_step(
    model: Model, original: Method, trainer: Any, wrapped: Any, inputs: Any, prediction_loss_only: bool,
    *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    """With labels, a zoo model gives logits only if they are asked for."""
    inputs = inputs if prediction_loss_only else {"logits": True, **inputs}
    return original(trainer, wrapped, inputs, prediction_loss_only, *args, **kwargs)


def _save(model: Model, original: Method, trainer: Any, output_dir: str | None = None, state_dict: Any = None) -> None:
    if not trainer.args.should_save:
        return
    folder = Path(output_dir or trainer.args.output_dir)
    folder.mkdir(parents=True, exist_ok=True)  # Other ranks make it meanwhile, so zoo cannot rename a new one to it.
    (model.save_adapter if model._current_adapter() else model.save)(folder)
    if not isinstance(trainer.processing_class, (Processor, type(None))):
        trainer.processing_class.save_pretrained(folder)
    torch.save(trainer.args, folder / "training_args.bin")


def _load_from_checkpoint(
    model: Model, original: Method, trainer: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any
) -> None:
    restore(model, Path(resume_from_checkpoint))


def _load_best_model(model: Model, original: Method, trainer: Any) -> None:
    restore(model, Path(trainer.state.best_model_checkpoint))


_FOR_ZOO: dict[str, Method] = {
    "train": _train,
    "prediction_step": _prediction_step,
    "_save": _save,
    "_load_from_checkpoint": _load_from_checkpoint,
    "_load_best_model": _load_best_model,
}


def _dispatching(original: Method, for_zoo: Method) -> Method:
    @functools.wraps(original)
    def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        model = getattr(trainer.model, "_orig_mod", trainer.model)  # That is what torch.compile has wrapped.
        if isinstance(model, Model):
            return for_zoo(model, original, trainer, *args, **kwargs)
        return original(trainer, *args, **kwargs)

    return method


@functools.cache
def adapt() -> None:
    """Wraps the Trainer that the user's program has imported."""
    module: Any = sys.modules["transformers.trainer"]
    for name, for_zoo in _FOR_ZOO.items():
        setattr(module.Trainer, name, _dispatching(getattr(module.Trainer, name), for_zoo))
    align = module.align_special_tokens

    def align_special_tokens(model: Any, processing_class: Any) -> None:
        """It would write the tokenizer's ids into the config. zoo reads those from the tokenizer's files."""
        if not isinstance(getattr(model, "_orig_mod", model), Model):
            align(model, processing_class)

    module.align_special_tokens = align_special_tokens
