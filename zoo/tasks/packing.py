"""transformers' padded [B, T] inputs, checked and laid end to end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.errors import InputError

Integers = NDArray[np.int64]


def integers(name: str, value: Any, *shapes: tuple[int | None, ...]) -> Integers:
    """Returns `value` as an int64 numpy array. It must have one of `shapes`, in which None stands for any size."""
    try:
        array = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a tensor of integers with rows of one length") from error
    if array.size and array.dtype.kind not in "iub":
        raise InputError(f"{name} must hold integers, not {array.dtype}")
    for shape in shapes:
        if array.ndim == len(shape) and all(
            size in (None, actual) for size, actual in zip(shape, array.shape, strict=True)
        ):
            return array.astype(np.int64)
    wanted = " or ".join(f"[{', '.join('any' if size is None else str(size) for size in shape)}]" for shape in shapes)
    raise InputError(f"{name} must have shape {wanted}, not {list(array.shape)}")


def read_mask(attention_mask: Any, shape: tuple[int, int], past: list[int] | None) -> NDArray[np.bool_]:
    """Returns which of the [B, T] new tokens are not padding. The mask may also cover a cache's `past` tokens."""
    if attention_mask is None:
        return np.ones(shape, bool)
    if isinstance(attention_mask, Tensor) and attention_mask.is_floating_point():
        attention_mask = torch.where((attention_mask == 0) | (attention_mask == 1), attention_mask, -1).long()
    if getattr(attention_mask, "ndim", 2) > 2:
        raise InputError(
            "attention_mask must have shape [B, T]: attention is always causal; to pack sequences in a row, "
            "restart position_ids"
        )
    mask = integers("attention_mask", attention_mask, shape if past is None else (shape[0], None))
    if not np.isin(mask, (0, 1)).all():
        raise InputError("attention_mask must hold only 0 and 1; to pack sequences in a row, restart position_ids")
    old, new = mask[:, : -shape[1]], mask[:, -shape[1] :]
    if new.shape != shape or (old.size and old.sum(1).tolist() != past):
        raise InputError(f"attention_mask must cover the {shape[1]} new tokens, or those and the cache's {past}")
    return new.astype(bool)


@dataclass(frozen=True)
class Packing:
    """The mapping between a padded [B, T] input and its packed sequences. A "real" token is one that is not padding."""

    mask: NDArray[np.bool_]
    rows: list[int]  # for each sequence, the row it came from
    lengths: list[int]
    positions: Integers | None  # if the caller gave them: [3, tokens], or [1, tokens] where they count tokens
    source: Integers | None = None  # with shared prefixes: for each real token, its row in the deduplicated batch

    @property
    def has_three_axes(self) -> bool:
        """Whether the caller has placed every token in time, height and width."""
        return self.positions is not None and len(self.positions) == 3

    def running(self, tokens: Integers) -> Integers:
        """Maps indices of real tokens to their rows in the batch that runs, where a shared prefix appears once."""
        return tokens if self.source is None else self.source[tokens]

    def whole(self, packed: Tensor) -> Tensor:
        """Undoes prefix sharing: expands one row per token that ran to one row per real token."""
        return packed if self.source is None else _rows(packed, self.source)

    def spread(self, packed: Tensor, columns: Integers | None = None) -> Tensor:
        """Pads one row per real token of these columns back to [B, columns, ...], with zeros for the padding."""
        mask = self.mask if columns is None else self.mask[:, columns]
        if not mask.all():
            real_indices = torch.from_numpy(np.flatnonzero(mask)).to(packed.device)
            packed = packed.new_zeros(mask.size, *packed.shape[1:]).index_copy(0, real_indices, packed)
        return packed.reshape(*mask.shape, *packed.shape[1:])

    def real(self, padded: Tensor) -> Tensor:
        """Returns a packed copy of the real tokens of a [B, T, ...] tensor."""
        return _rows(padded.flatten(0, 1), np.flatnonzero(self.mask))

    def select(self, packed: Tensor, columns: Integers, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies `function` to the real tokens of these columns. A token of a shared prefix is computed once."""
        packed_index = self.mask.cumsum().reshape(self.mask.shape) - 1
        rows = self.running(packed_index[:, columns][self.mask[:, columns]])
        if self.source is None:
            return function(_rows(packed, rows))
        distinct, inverse = np.unique(rows, return_inverse=True)
        return _rows(function(_rows(packed, distinct)), inverse)


def _rows(tensor: Tensor, rows: Integers) -> Tensor:
    return tensor.index_select(0, torch.from_numpy(rows).to(tensor.device))


def pack(mask: NDArray[np.bool_], position_ids: Any, boundaries: Mapping[str, Any] | None = None) -> Packing:
    """Divides the real tokens into sequences.

    Every row begins a sequence. Within a row, `boundaries` say where others begin, or else restarts of `position_ids`
    do.
    """
    row_of = np.nonzero(mask)[0]
    first_in_row = np.diff(row_of, prepend=-1) > 0
    given_positions = None if position_ids is None else _read_positions(position_ids, mask)
    begins = first_in_row
    if boundaries:
        marks = [first_in_row | _marked(name, value, mask) for name, value in boundaries.items()]
        begins = marks[0]
        if any((other != begins).any() for other in marks):
            raise InputError(f"{' and '.join(boundaries)} do not agree on where the sequences begin")
    elif given_positions is not None:
        # With four axes, the first holds the text positions, and it alone shows where sequences begin.
        begins = _restarts(given_positions[:1] if len(given_positions) == 4 else given_positions, first_in_row)
    starts = np.flatnonzero(begins)
    positions = None if given_positions is None else np.ascontiguousarray(given_positions[-3:])
    return Packing(mask, row_of[starts].tolist(), np.diff(starts, append=len(row_of)).tolist(), positions)


def _read_positions(position_ids: Any, mask: NDArray[np.bool_]) -> Integers:
    """Checks `position_ids`, and returns those of the real tokens as [axes, tokens], with 1, 3 or 4 axes."""
    shapes = [(*axes, rows, mask.shape[1]) for axes in ((), (3,), (4,)) for rows in dict.fromkeys((len(mask), 1))]
    given = integers("position_ids", position_ids, *shapes)
    given = np.broadcast_to(given, (1 if given.ndim == 2 else len(given), *mask.shape))[:, mask]
    if (given < 0).any():
        raise InputError("position_ids must not be negative")
    return given


def _restarts(positions: Integers, first_in_row: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Returns a mask of the tokens at which the positions restart, and so begin a sequence.

    Usually the position on the first axis decreases there. After a sequence of one token it does not, so a token also
    begins a sequence if its position is 0 on every axis, or equals that of its row's first token.
    """
    row_start_positions = positions[:, first_in_row][:, first_in_row.cumsum() - 1]
    steps_back = np.diff(positions[0], prepend=0) < 0
    return steps_back | ~positions.any(0) | (positions == row_start_positions).all(0)


def _marked(name: str, value: Any, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Returns a mask of the real tokens at which `seq_idx`, or a list of cumulative lengths, begins a sequence."""
    if name == "seq_idx":
        sequence_of = integers(name, value, mask.shape)[mask]
    else:
        ends = integers(name, value, (None,))
        real_count = int(mask.sum())
        if len(ends) < 2 or ends[0] or ends[-1] not in (real_count, mask.size) or (np.diff(ends) < 0).any():
            raise InputError(
                f"{name} must rise from 0 to the number of tokens, {real_count}, and is {ends.tolist()!r:.80}"
            )
        # The cumulative lengths may or may not count the padding.
        token_indices = np.arange(real_count) if ends[-1] == real_count else np.flatnonzero(mask)
        sequence_of = np.searchsorted(ends, token_indices, "right")
    return np.diff(sequence_of, prepend=sequence_of[:1]) != 0
