"""Where the sequences begin when several share a row, so that the delta rule keeps apart what attention does.

Given no mask and no cache, transformers' attention begins a sequence wherever `position_ids` do not rise by one. Its
recurrent layers are not shown the positions, and read `cu_seq_lens_q` or `seq_idx` instead. Only the decoder sees both.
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
_NO_CACHE = "a cache holds one sequence for each row; pass use_cache=False with packed sequences"


def decoder_forward(decoder: Any, site: Site, *args: Any, **kwargs: Any) -> Any:
    """transformers' own `forward`, with the boundaries that attention will use added to its keywords."""
    forward = original_forward(decoder)
    given = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs if args else kwargs
    tokens = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    if tokens is None:
        return forward(*args, **kwargs)  # It says what is missing.
    rows, length = tokens.shape[:2]
    declared = _declared_lengths(given, rows, length)
    mask = given.get("attention_mask")
    is_callers_mask = isinstance(mask, dict) or (mask is not None and len(mask.shape) == 4)
    has_cache = given.get("cache") is not None or given.get("past_key_values") is not None
    steps = _position_steps(given.get("position_ids"), rows, length)
    if declared or (mask is None and steps is not None and (steps <= 0).any()):
        if has_cache or given.get("use_cache"):
            raise InputError(_NO_CACHE)
        kwargs = kwargs | {"use_cache": False}  # The config's default would make one.
        if _is_qwen4(decoder):
            _check_packed_qwen4(decoder, given)
    elif is_callers_mask and not has_cache and steps is not None and (steps < 0).any():
        raise InputError(
            "the delta rule does not read a 4-D attention_mask, and would mix the sequences that these position_ids "
            "begin; pass seq_idx or cu_seq_lens_q"
        )
    if _is_qwen4(decoder):
        return forward(*args, **kwargs)

    by_position = _lengths_from_breaks(steps != 1) if mask is None and steps is not None else None
    if declared not in (None, by_position) and not (is_callers_mask or is_flash_attention_requested(decoder.config)):
        raise InputError(
            "attention would mix these packed sequences; pass position_ids that start again with each sequence, "
            "and no attention_mask"
        )
    return forward(*args, **kwargs, **({_BY_POSITION: by_position} if by_position else {}))


def _is_qwen4(decoder: Any) -> bool:
    return hasattr(decoder.config, "indexer_budget")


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
        raise InputError(_NO_CACHE)
    return [length] * rows


def _declared_lengths(keywords: Mapping[str, Any], rows: int, length: int) -> list[int] | None:
    """None unless some row holds several sequences. The boundaries count through all rows, end to end."""
    if (boundaries := keywords.get("cu_seq_lens_q")) is not None:
        lengths = [count for count in lengths_between(boundaries, rows * length) if count]
        return None if lengths == [length] * rows else lengths
    if (sequence_ids := keywords.get("seq_idx")) is not None:
        return _lengths_from_breaks(sequence_ids.expand(rows, length).diff() != 0)
    return None


def _position_steps(position_ids: Tensor | None, rows: int, length: int) -> Tensor | None:
    """[B, T - 1]: by how much the position rises to the next token. None if the positions do not say."""
    if position_ids is None or length == 1:
        return None
    if position_ids.dim() == 3:
        if len(position_ids) != 4:  # The three axes of images alone say nothing about sequences.
            return None
        position_ids = position_ids[0]
    return position_ids.expand(rows, length).diff()


def _lengths_from_breaks(breaks: Tensor) -> list[int] | None:
    """`breaks` [B, T - 1] is true where the next token begins a sequence. None if no row has a break."""
    if not breaks.any():
        return None
    is_last = F.pad(breaks, (0, 1), value=True).flatten()
    ends = is_last.nonzero()[:, 0] + 1
    return torch.diff(ends, prepend=ends.new_zeros(1)).tolist()
