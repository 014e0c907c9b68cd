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


def resized(base, vocab_size):
    """New rows are random, so that an adapter must bring them to give the same logits."""
    model = tiny.load_oracle(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model.requires_grad_(False)


def from_peft(base, folder, vocab_size=None, save_embedding_layers="auto", **options):
    import peft

    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options)
    model = shake(peft.get_peft_model(resized(base, vocab_size), config))
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model.eval()


def in_peft(base, folder, vocab_size=None):
    import peft

    return peft.PeftModel.from_pretrained(resized(base, vocab_size), folder).eval()


def inputs_for(model):
    return model.processor([[tiny.turn("Hi", *([tiny.picture(16, 24)] if model.config.vision else []))]])
