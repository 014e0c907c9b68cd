"""Inputs for a plain and a patched model of transformers, and comparing what the two compute."""

import torch

from tests import tiny
from tests.oracle import load_transformers

IMAGE, PAD = tiny.ID["<|image_pad|>"], tiny.ID["<|endoftext|>"]


def load(folder, dtype=torch.float32, **options):
    """With eager experts, because PyTorch's grouped product refuses the tiny models' odd widths in 16 bits."""
    return load_transformers(folder, dtype, experts_implementation="eager", **options)


def padded_batch(model, length=18):
    """A row that is padded on the left and one on the right. The first holds an image if the model has a tower."""
    ids, mask = tiny.random_ids(2, length), torch.ones(2, length, dtype=torch.long)
    mask[0, :3] = mask[1, -4:] = 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    if hasattr(model.config, "vision_config"):
        ids[0, 4:10] = torch.tensor([tiny.ID["<|vision_start|>"], *[IMAGE] * 4, tiny.ID["<|vision_end|>"]])
        pixels = torch.randn(16, 96, generator=torch.Generator().manual_seed(0))
        grid = torch.tensor([[1, 4, 4]])
        inputs |= {"pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": (ids == IMAGE).long()}
    return inputs


def step(model, inputs):
    """The logits of the real tokens, and the gradients of a loss on them."""
    logits = model(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()].float()
    loss = torch.nn.functional.cross_entropy(logits, tiny.random_ids(len(logits), seed=1))
    return logits.detach(), tiny.gradients(model, loss)


def assert_same_step(patched, plain):
    inputs = padded_batch(plain)
    (logits, gradients), (expected, expected_gradients) = step(patched, inputs), step(plain, inputs)
    tiny.assert_equal(logits, expected)
    tiny.assert_same_gradients(gradients, expected_gradients)
    return gradients


def zoo_ops(model):
    """The names of zoo's ops that a forward pass launches."""
    seen = set()

    class Listener(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "zoo":
                seen.add(op.name().removeprefix("zoo::"))
            return op(*args, **(kwargs or {}))

    with torch.no_grad(), Listener():
        model(**padded_batch(model))
    return seen
