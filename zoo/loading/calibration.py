"""Quantising with the help of the user's text, one block at a time.

The text runs through a block in its plain weights, which shows how each projection's inputs vary together. The weights
are then rounded so that their errors cancel on such inputs, and the block runs again to give the next one its inputs.
"""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.checkpoint.assignment import Assignment, Destination
from zoo.errors import InputError
from zoo.inputs.vocabulary import Vocabulary
from zoo.kernels.quantized import Matrix, tensors_of
from zoo.loading.quantization import Feedback, Quantizer
from zoo.models.batch import Batch
from zoo.models.layers.experts import Experts
from zoo.models.layers.weights import Role, set_weight, weight_of
from zoo.models.network import Network

PASSAGE, FEWEST_TOKENS, MOST_TOKENS = 512, 512, 16_384
_PASSAGES_AT_ONCE = 4
_DAMPING = 0.01  # The share of the inputs' mean square that is added to each, for the directions that the text missed.


def read_passages(text: str, vocabulary: Vocabulary | None, network: Network) -> list[list[int]]:
    """Up to MOST_TOKENS of the text, spread evenly over it."""
    if vocabulary is None or network.decoder.embed_tokens.weight is None:
        raise InputError("calibration needs the checkpoint's tokenizer and its token embedding")
    length, most = min(PASSAGE, network.config.context_length), MOST_TOKENS // PASSAGE
    if len(text) > 32 * MOST_TOKENS:  # Tokenising all of a very long one would only take time.
        stride = len(text) // most
        text = "\n\n".join(text[start : start + 8 * PASSAGE] for start in range(0, len(text), stride))
    ids = vocabulary.encode(text)
    if len(ids) < FEWEST_TOKENS:
        raise InputError(
            f"calibration has {len(ids):,} tokens, and needs {FEWEST_TOKENS} or more; give the text itself, not a path"
        )
    count = min(most, len(ids) // length)
    return [ids[start : start + length] for start in range(0, len(ids), len(ids) // count)][:count]


def calibrate(
    network: Network, passages: Sequence[Sequence[int]], assignments: Sequence[Assignment], quantizer: Quantizer,
    destination_of: Callable[[Assignment], Destination], read_plain: Callable[[Assignment], Matrix],
) -> None:  # fmt: skip
    """Fill `assignments`, as far as they are in the decoder's blocks. All other weights must be filled."""
    passes = []
    for start in range(0, len(passages), _PASSAGES_AT_ONCE):
        together = passages[start : start + _PASSAGES_AT_ONCE]
        ids = torch.tensor(together, device=network.device).flatten()
        batch = replace(Batch.pack(list(map(len, together)), device=network.device), ids=ids)
        passes.append((network.embed(ids), batch))

    blocks = network.decoder.layers
    for index, block in enumerate(blocks):
        logging.getLogger("zoo").info(f"calibrating block {index + 1} of {len(blocks)}")
        members = set(block.modules())
        its_own = [assignment for assignment in assignments if assignment.owner in members]
        for assignment in its_own:
            set_weight(assignment.owner, assignment.attribute, read_plain(assignment))
        with _Inputs.watching({assignment.owner for assignment in its_own}) as inputs:
            for hidden, batch in passes:
                block(hidden, batch)
        for assignment in its_own:
            weight = quantizer.quantize(assignment, destination_of(assignment), inputs.feedback(assignment))
            set_weight(assignment.owner, assignment.attribute, weight)
        passes = [(block(hidden, batch), batch) for hidden, batch in passes]
        for assignment in its_own:
            for part in tensors_of(weight_of(assignment.owner, assignment.attribute)):
                destination_of(assignment).written(part)


class _Inputs:
    """What the projections of one block have been given."""

    def __init__(self) -> None:
        self._moments: dict[nn.Module, Tensor] = {}  # the sum of x.T @ x
        self._tokens: dict[nn.Module, int] = defaultdict(int)
        self._routed: dict[nn.Module, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # inputs and chosen experts
        self._latest: tuple[Tensor, Tensor] | None = None  # Several projections read the same inputs in a row.

    @classmethod
    @contextlib.contextmanager
    def watching(cls, owners: set[Any]) -> Iterator["_Inputs"]:
        inputs = cls()
        with contextlib.ExitStack() as hooks:
            for owner in owners:
                hooks.enter_context(owner.register_forward_pre_hook(inputs._see))
            yield inputs
        inputs._latest = None

    def _see(self, owner: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        x = arguments[0]
        if self._latest is None or self._latest[0] is not x:
            self._latest = x, x.float().T @ x.float()
        moments = self._latest[1]
        self._moments[owner] = self._moments[owner].add_(moments) if owner in self._moments else moments.clone()
        self._tokens[owner] += len(x)
        if isinstance(owner, Experts):
            self._routed[owner].append((x, arguments[1]))

    def feedback(self, assignment: Assignment) -> Feedback:
        """All experts share one for their first product, since each alone may have seen few tokens."""
        owner = assignment.owner
        if assignment.declaration.role == Role.EXPERTS and assignment.declaration.fed_by:
            return functools.partial(self._of_expert, owner)
        if owner not in self._moments:  # The text never reached it.
            return lambda expert: None
        factor = functools.cache(lambda: _factor(self._moments[owner], self._tokens[owner]))
        return lambda expert: factor()

    def _of_expert(self, owner: Any, expert: int | None) -> Tensor | None:
        x = torch.cat([x[chosen.eq(expert or 0).any(1)] for x, chosen in self._routed[owner]]).float()
        weights = owner.weights()
        gate, up = (x @ stack[expert].dequantize().T.to(x.device) for stack in (weights.gate, weights.up))
        hidden = F.silu(gate) * up
        return _factor(hidden.T @ hidden, len(hidden))


def _factor(moments: Tensor, tokens: int) -> Tensor | None:
    """The upper Cholesky factor of the inverse of the damped moments. Fewer tokens get more damping."""
    if not moments.isfinite().all():
        raise InputError("the calibration text made the model's activations overflow; use dtype=torch.float32")
    diagonal = moments.diagonal()
    if not diagonal.mean() > 0:
        return None
    damping = _DAMPING * diagonal.mean() + len(moments) / (4 * tokens) * diagonal
    matrix = moments.flip(0, 1).cpu()  # Reversed, the inverse of its lower factor is the factor that is wanted.
    matrix.diagonal().add_(damping.flip(0).cpu())
    matrix = torch.linalg.cholesky(matrix.div_(float(diagonal.mean())))
    matrix = torch.linalg.solve_triangular(matrix, torch.eye(len(matrix)), upper=False)
    return matrix.flip(0, 1).contiguous()
