"""Adapters with random values, made by zoo or by peft."""

import torch

from tests import tiny


def shake(model):
    """A new adapter changes nothing, so every trainable parameter gets some noise."""
    generator = torch.Generator().manual_seed(2)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return model


def from_peft(base, folder, **options):
    import peft

    model = shake(peft.get_peft_model(tiny.load_oracle(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options)))
    model.save_pretrained(folder)
    return model.eval()


def in_peft(base, folder):
    import peft

    return peft.PeftModel.from_pretrained(tiny.load_oracle(base), folder).eval()


def inputs_for(model):
    return model.processor([[tiny.turn("Hi", *([tiny.picture(16, 24)] if model.config.vision else []))]])
