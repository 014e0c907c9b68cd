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
    """`value` on the host, if it has one of these shapes, in which None is any size."""
    try:
        array = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a tensor of integers with rows of one length") from error
    if array.size and array.dtype.kind not in "iub":
        raise InputError(f"{name} must hold integers, not {array.dtype}")
    for shape in shapes:
        if array.ndim == len(shape) and all(
            size in (None, real) for size, real in zip(shape, array.shape, strict=True)
        ):
            return array.astype(np.int64)
    wanted = " or ".join(f"[{', '.join('any' if size is None else str(size) for size in shape)}]" for shape in shapes)
    raise InputError(f"{name} must have shape {wanted}, not {list(array.shape)}")


def read_mask(attention_mask: Any, shape: tuple[int, int], past: list[int] | None) -> NDArray[np.bool_]:
    """Which of the [B, T] new tokens are real. With a cache, the mask may cover the past ones too."""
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
    """Where the real tokens of a [B, T] input go."""

    mask: NDArray[np.bool_]
    rows: list[int]  # for each sequence, the row it came from
    lengths: list[int]
    positions: Integers | None  # if the caller gave them: [3, tokens], or [1, tokens] where they count tokens
    source: Integers | None = None  # with a shared prefix: for each real token, the one that ran for it

    @property
    def has_three_axes(self) -> bool:
        """Whether the caller has placed every token in time, height and width."""
        return self.positions is not None and len(self.positions) == 3

    def running(self, tokens: Integers) -> Integers:
        return tokens if self.source is None else self.source[tokens]

    def whole(self, packed: Tensor) -> Tensor:
        """One value per token that ran, to one per real token."""
        return packed if self.source is None else _rows(packed, self.source)

    def spread(self, packed: Tensor, columns: Integers | None = None) -> Tensor:
        """One value per real token of these columns, back to [B, columns, ...] with zeros for the padding."""
        mask = self.mask if columns is None else self.mask[:, columns]
        if not mask.all():
            places = torch.from_numpy(np.flatnonzero(mask)).to(packed.device)
            packed = packed.new_zeros(mask.size, *packed.shape[1:]).index_copy(0, places, packed)
        return packed.reshape(*mask.shape, *packed.shape[1:])

    def real(self, padded: Tensor) -> Tensor:
        """[B, T, ...] to a copy of its real tokens."""
        return _rows(padded.flatten(0, 1), np.flatnonzero(self.mask))

    def select(self, packed: Tensor, columns: Integers, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of the real tokens of these columns, computed once for those that ran as one."""
        order = self.mask.cumsum().reshape(self.mask.shape) - 1
        rows = self.running(order[:, columns][self.mask[:, columns]])
        if self.source is None:
            return function(_rows(packed, rows))
        distinct, places = np.unique(rows, return_inverse=True)
        return _rows(function(_rows(packed, distinct)), places)


def _rows(tensor: Tensor, rows: Integers) -> Tensor:
    return tensor.index_select(0, torch.from_numpy(rows).to(tensor.device))


def pack(mask: NDArray[np.bool_], position_ids: Any, boundaries: Mapping[str, Any] | None = None) -> Packing:
    """Every row begins a sequence. Within a row, `boundaries` say where others begin, or else the positions do."""
    row_of = np.nonzero(mask)[0]
    first_in_row = np.diff(row_of, prepend=-1) > 0
    given = None if position_ids is None else _read_positions(position_ids, mask)
    begins = first_in_row
    if boundaries:
        marks = [first_in_row | _marked(name, value, mask) for name, value in boundaries.items()]
        begins = marks[0]
        if any((other != begins).any() for other in marks):
            raise InputError(f"{' and '.join(boundaries)} do not agree on where the sequences begin")
    elif given is not None:
        begins = _restarts(given[:1] if len(given) == 4 else given, first_in_row)  # Of four axes the first counts.
    starts = np.flatnonzero(begins)
    positions = None if given is None else np.ascontiguousarray(given[-3:])
    return Packing(mask, row_of[starts].tolist(), np.diff(starts, append=len(row_of)).tolist(), positions)


def _read_positions(position_ids: Any, mask: NDArray[np.bool_]) -> Integers:
    """[1, 3 or 4, real tokens]."""
    shapes = [(*axes, rows, mask.shape[1]) for axes in ((), (3,), (4,)) for rows in dict.fromkeys((len(mask), 1))]
    given = integers("position_ids", position_ids, *shapes)
    given = np.broadcast_to(given, (1 if given.ndim == 2 else len(given), *mask.shape))[:, mask]
    if (given < 0).any():
        raise InputError("position_ids must not be negative")
    return given


def _restarts(positions: Integers, first_in_row: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A restart steps back in time. After a sequence of one token it stays at 0, or at what the row began with."""
    opening = positions[:, first_in_row][:, first_in_row.cumsum() - 1]
    steps_back = np.diff(positions[0], prepend=0) < 0
    return steps_back | ~positions.any(0) | (positions == opening).all(0)


def _marked(name: str, value: Any, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The real tokens at which `seq_idx`, or a list of cumulative lengths, begins a sequence."""
    if name == "seq_idx":
        sequence_of = integers(name, value, mask.shape)[mask]
    else:
        ends, real = integers(name, value, (None,)), int(mask.sum())
        if len(ends) < 2 or ends[0] or ends[-1] not in (real, mask.size) or (np.diff(ends) < 0).any():
            raise InputError(f"{name} must rise from 0 to the number of tokens, {real}, and is {ends.tolist()!r:.80}")
        places = np.arange(real) if ends[-1] == real else np.flatnonzero(mask)  # It may count the padding or not.
        sequence_of = np.searchsorted(ends, places, "right")
    return np.diff(sequence_of, prepend=sequence_of[:1]) != 0
