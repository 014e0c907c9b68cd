"""Where the sequences begin when several share a row, so that the delta rule keeps apart what attention does.

transformers' attention finds them where `position_ids` start again, given no mask and no cache. Its recurrent layers
are not shown the positions, and read `cu_seq_lens_q` or `seq_idx` instead. Only the decoder sees both.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.generic import is_flash_attention_requested

from zoo.errors import InputError, UnsupportedError
from zoo.integrations.transformers.forwards import Site, original_forward
from zoo.kernels.fla_delta_rule import lengths_between

_BY_POSITION = "zoo_lengths_by_position"  # The decoder hands keywords that it does not know to its layers.


def decoder_forward(decoder: Any, site: Site, *args: Any, **kwargs: Any) -> Any:
    """transformers' own `forward`, with the boundaries that attention will use added to its keywords."""
    forward = original_forward(decoder)
    given = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs if args else kwargs
    tokens = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    if tokens is None:
        return forward(*args, **kwargs)  # It says what is missing.
    rows, length = tokens.shape[:2]
    declared = _declared_lengths(given, rows, length)
    if hasattr(decoder.config, "indexer_budget"):
        if declared:
            _check_packed_qwen4(decoder, given)
        return forward(*args, **kwargs)

    mask = given.get("attention_mask")
    by_position = _lengths_by_position(given.get("position_ids"), rows, length) if mask is None else None
    is_callers_mask = isinstance(mask, dict) or (mask is not None and len(mask.shape) == 4)
    if declared not in (None, by_position) and not (is_callers_mask or is_flash_attention_requested(decoder.config)):
        raise InputError(
            "attention would mix these packed sequences; pass position_ids that start again with each sequence, "
            "and no attention_mask"
        )
    return forward(*args, **kwargs, **({_BY_POSITION: by_position} if by_position else {}))


def _check_packed_qwen4(decoder: Any, keywords: Mapping[str, Any]) -> None:
    """Qwen4's attention reads neither the positions nor `seq_idx`."""
    if getattr(decoder.config, "ple_layer_ids", None):
        raise UnsupportedError(
            f"the n-gram layers of {type(decoder).__name__} would mix packed sequences; pad the sequences instead"
        )
    if keywords.get("cu_seq_lens_q") is None:
        raise InputError("attention would mix these packed sequences; pass cu_seq_lens_q")


def sequence_lengths(keywords: Mapping[str, Any], rows: int, length: int, has_cache: bool) -> list[int]:
    """The sequences that lie end to end in a layer's input, from the keywords that the layer was called with."""
    declared = _declared_lengths(keywords, rows, length)
    if not has_cache:
        return declared or keywords.get(_BY_POSITION) or [length] * rows
    if declared:
        raise InputError("a cache holds one sequence for each row; pass use_cache=False with packed sequences")
    return [length] * rows


def _declared_lengths(keywords: Mapping[str, Any], rows: int, length: int) -> list[int] | None:
    """None unless some row holds several sequences. The boundaries count through all rows, end to end."""
    if (boundaries := keywords.get("cu_seq_lens_q")) is not None:
        lengths = [count for count in lengths_between(boundaries, rows * length) if count]
        return None if lengths == [length] * rows else lengths
    if (sequence_ids := keywords.get("seq_idx")) is not None:
        return _lengths_from_breaks(sequence_ids.expand(rows, length).diff() != 0)
    return None


def _lengths_by_position(position_ids: Tensor | None, rows: int, length: int) -> list[int] | None:
    if position_ids is None or length == 1:
        return None
    if position_ids.dim() == 3:
        if len(position_ids) != 4:  # The three axes of images alone say nothing about sequences.
            return None
        position_ids = position_ids[0]
    return _lengths_from_breaks(position_ids.expand(rows, length).diff() != 1)


def _lengths_from_breaks(breaks: Tensor) -> list[int] | None:
    """`breaks` [B, T - 1] is true where the next token begins a sequence. None if no row has a break."""
    if not breaks.any():
        return None
    is_last = F.pad(breaks, (0, 1), value=True).flatten()
    ends = is_last.nonzero()[:, 0] + 1
    return torch.diff(ends, prepend=ends.new_zeros(1)).tolist()
