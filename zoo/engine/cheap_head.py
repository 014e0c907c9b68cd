"""When a CPU's decode steps take their logits from a shortlist, which reads a fraction of the head's bytes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from zoo.kernels.format import FORMATS
from zoo.kernels.fusions.sampling import MOST_RANKED_WITHOUT_SORT
from zoo.kernels.packing import AFFINE_GROUP
from zoo.kernels.quantized import Matrix, columns_of, nbytes_of, tensors_of
from zoo.kernels.rounding import rounds_inputs
from zoo.models.layers.linear import Linear
from zoo.models.layers.weights import Place, Role, active_adapter, declared_weights, weight_of
from zoo.models.network import Network
from zoo.models.revision import Revision
from zoo.sampling.sample import SamplerInput

if TYPE_CHECKING:
    from zoo.kernels.fusions.shortlist_cpu import Shortlist

STEPS_BEFORE_COPYING = 64  # A short run would not earn back the time that making the copy takes.
SMALLEST_HEAD = 16 << 20  # bytes; a smaller one stays in the processor's cache
_LEAST_SAVING = 0.05  # of the bytes that a token reads
_LOGITS = Network.logits  # before any patch


def _needs_only_the_greatest(row: SamplerInput) -> bool:
    settings = row.settings
    is_limited = not settings.temperature or 0 < settings.top_k <= MOST_RANKED_WITHOUT_SORT
    return is_limited and row.marks is None and row.offsets is None and settings.logprobs is None


def _bare_head(network: Network) -> Matrix | None:
    """The head's matrix, if the logits are nothing but a product with it."""
    layer = network.lm_head or network.decoder.embed_tokens
    is_plain = network.lm_head is None or (type(layer) is Linear and layer.bias is None and not active_adapter(layer))
    if not is_plain or type(layer.place) is not Place:
        return None
    head = weight_of(layer)
    if head is None or columns_of(head) is not None or head.shape[1] % AFFINE_GROUP:
        return None
    return head if all(part.is_contiguous() for part in tensors_of(head)) else None


def _is_worth_copying(network: Network, head: Matrix) -> bool:
    moe = network.config.moe
    routed_share = moe.num_experts_per_tok / moe.num_experts if moe else 1
    in_blocks = sum(
        nbytes_of(weight_of(owner, attribute)) * (routed_share if declaration.role == Role.EXPERTS else 1)
        for _, owner, attribute, declaration in declared_weights(network.decoder.layers)
    )
    saving = nbytes_of(head) - FORMATS["affine4"].nbytes(head.shape)
    return nbytes_of(head) >= SMALLEST_HEAD and saving >= _LEAST_SAVING * (in_blocks + nbytes_of(head))


class CheapHead:
    """Only for steps that can be recorded, since no hook then waits for the logits."""

    def __init__(self, network: Network, vocab_size: int) -> None:
        self._network, self._vocab_size = network, vocab_size
        self.enabled = True
        self._must_compare = self._could_serve = self._has_decided = False
        self._shortlist: Shortlist | None = None
        self._steps = self._most_rows = 0
        self._revision = Revision()

    def shortlist_for(self, rows: Sequence[SamplerInput]) -> "Shortlist | None":
        """Call this once for each decode step."""
        is_patched = getattr(self._network.logits, "__func__", None) is not _LOGITS
        self._could_serve = self.enabled and not is_patched and all(map(_needs_only_the_greatest, rows))
        if not self._could_serve:
            return None
        self._steps += 1
        if self._steps >= STEPS_BEFORE_COPYING and not self._has_decided:
            self._has_decided = True
            self._copy()
        return self._shortlist if len(rows) <= self._most_rows else None

    def count_steps(self, count: int) -> None:
        """For steps that repeated the last one without asking `shortlist_for`."""
        if self._could_serve:
            self._steps += count

    def _copy(self) -> None:
        from zoo.kernels.fusions.shortlist_cpu import Shortlist

        head, round_for_bits = _bare_head(self._network), self._network.kernels.round_for_bits
        if head is not None and _is_worth_copying(self._network, head):
            self._shortlist = Shortlist(head, self._vocab_size, round_for_bits)
            # With more rows, arithmetic and not memory bounds the product, and that of integers is the copy's own.
            self._most_rows = 2 if rounds_inputs(head, round_for_bits) else 16

    def expect_change(self) -> None:
        """Have the next `follow` compare the head's values, since PyTorch does not count edits through `.data`."""
        self._must_compare = True

    def follow(self, revision: Revision) -> bool:
        """Drop the copy if the head has changed, and return whether that happened."""
        must_compare, self._must_compare = self._must_compare, False
        shortlist, old = self._shortlist, self._revision
        is_stale = revision.structure != old.structure
        if shortlist and not is_stale and (must_compare or revision.number != old.number):
            is_stale = not shortlist.is_current()
        if is_stale:
            self._shortlist, self._has_decided = None, False
            self._steps = self._most_rows = 0
        self._revision = revision
        return is_stale
