"""Which format `quantize=` gives each weight.

"int4" mixes formats. Every weight starts with four bits, and the head with six. Then bits are added where they lower
the error most for their bytes, until the model is as large as it would be in "int4_plain".
"""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from zoo.kernels.format import FORMATS
from zoo.kernels.quantized import encodable_formats
from zoo.models.layers.weights import Declaration, Role, declared_weights, weight_of
from zoo.models.network import Network

MIXED, PLAIN = "int4", "int4_plain"
_LADDER = ("affine4", "affine5", "affine6", "int8")
_ERRORS = (1, 1 / 4, 1 / 16, 1 / 256)  # the squared error on each rung
# Measured on SmolLM2-135M, like the `sensitivity` that layers declare. The head's is for each block of the model.
_HEAD, _EMBEDDING, _LAST_FEED_FORWARD, _OUTER_FEED_FORWARD = 12, 1, 8, 2


def recipe_names() -> list[str]:
    return [*encodable_formats(), PLAIN]


def format_for(declaration: Declaration, chosen: str | None) -> str | None:
    """The format of a weight of the decoder if all its blocks take `chosen`, or None if it stays as it is."""
    # A router's errors would change which experts run.
    if chosen is None or declaration.precise or declaration.role in (None, Role.VISION, Role.ROUTER):
        return None
    # The head's errors reach the logits directly, and the embedding may serve as the head.
    return "int8" if declaration.role in (Role.HEAD, Role.EMBEDDING) else chosen


@dataclass(frozen=True)
class _Weight:
    shape: tuple[int, ...]
    plain_format: str
    sensitivity: float
    first_rung: int

    def nbytes(self, rung: int) -> int:
        return FORMATS[_LADDER[rung]].nbytes(self.shape)


def choose_formats(network: Network, decoder: str | None, tower: str | None = None) -> dict[str, str]:
    """The format of each weight that these recipes for the decoder and for the tower quantise, by its name."""
    formats: dict[str, str] = {}
    for recipe, of_tower in ((decoder, False), (tower, True)):
        if recipe is not None:
            weights = dict(_weights(network, "int4" if recipe == PLAIN else recipe, of_tower))
            formats |= _mix(weights) if recipe == MIXED else {name: x.plain_format for name, x in weights.items()}
    return formats


def _weights(network: Network, format: str, of_tower: bool) -> Iterator[tuple[str, _Weight]]:
    blocks = network.decoder.layers
    block_of = {module: index for index, block in enumerate(blocks) for module in block.modules()}
    for name, owner, attribute, declaration in declared_weights(network):
        role, sensitivity = declaration.role, declaration.sensitivity
        plain_format = (format if role == Role.VISION else None) if of_tower else format_for(declaration, format)
        if plain_format is None:
            continue
        is_head = role == Role.HEAD or (role == Role.EMBEDDING and network.config.tie_word_embeddings)
        if role in (Role.HEAD, Role.EMBEDDING):
            sensitivity = (_HEAD if is_head else _EMBEDDING) * len(blocks)
        elif role in (Role.FEED_FORWARD, Role.EXPERTS) and owner in block_of:
            from_end = len(blocks) - 1 - block_of[owner]
            is_outer = block_of[owner] < 2 or from_end < 3
            sensitivity *= _LAST_FEED_FORWARD if not from_end else _OUTER_FEED_FORWARD if is_outer else 1
        yield name, _Weight(tuple(weight_of(owner, attribute).shape), plain_format, sensitivity, 2 * is_head)


def _mix(weights: Mapping[str, _Weight]) -> dict[str, str]:
    rungs = {name: weight.first_rung for name, weight in weights.items()}
    spare = sum(FORMATS[x.plain_format].nbytes(x.shape) - x.nbytes(x.first_rung) for x in weights.values())
    steps: list[tuple[float, str, int]] = []

    def offer(name: str) -> None:
        weight, rung = weights[name], rungs[name]
        if rung + 1 < len(_LADDER):
            cost = weight.nbytes(rung + 1) - weight.nbytes(rung)
            heapq.heappush(steps, (cost / (weight.sensitivity * (_ERRORS[rung] - _ERRORS[rung + 1])), name, cost))

    for name in weights:
        offer(name)
    while steps:
        _, name, cost = heapq.heappop(steps)
        if cost <= spare:
            spare -= cost
            rungs[name] += 1
            offer(name)
    return {name: _LADDER[rung] for name, rung in rungs.items()}
