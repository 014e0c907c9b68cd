"""Finding the tensors that belong to one quantised weight. Their names and dtypes say how they are to be read."""

import re
from collections.abc import Sequence

from zoo.checkpoint.quantized import floats, integers, native
from zoo.checkpoint.quantized.companions import Companions
from zoo.checkpoint.readable import Readable
from zoo.checkpoint.selection import HEAD
from zoo.checkpoint.tensors import StoredTensor
from zoo.fields import Fields

# These serve to round activations or the cache. zoo runs such a checkpoint with its weights alone quantised.
_OF_ACTIVATIONS = re.compile(r"\.((input|output)_(global_)?(scale|zero_point)|[qkv]_(scale|zero_point))$")


def combine(stored: Sequence[StoredTensor], settings: Fields) -> list[Readable]:
    """All tensors, with those of each quantised weight replaced by that weight.

    `settings` is the config's `quantization_config`, which may be empty.
    """
    by_name = {tensor.name: tensor for tensor in stored}
    reader = integers.Reader(settings, stored)
    weights: list[Readable] = []
    for tensor in stored:
        if tensor.is_plain:
            continue
        layer, _, attribute = tensor.name.rpartition(".")
        companions = Companions(by_name, layer)
        weight = native.read(tensor, companions, attribute)
        if weight is None and attribute in ("weight", "weight_packed", "qweight"):
            weight = floats.read(tensor, companions) or reader.read(tensor, companions)
        weights += [weight] if weight else []
    used = {id(source) for weight in weights for source in getattr(weight, "sources", ())}
    if HEAD not in by_name and (tied_scales := by_name.get(f"{HEAD}_scale")) and weights:  # They are the embedding's.
        used.add(id(tied_scales))
    others = (tensor for tensor in stored if id(tensor) not in used)
    is_quantized = bool(weights or settings.values)
    return [*(tensor for tensor in others if not (is_quantized and _OF_ACTIVATIONS.search(tensor.name))), *weights]
