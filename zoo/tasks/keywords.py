"""The keywords of transformers that are not in the signature of `forward`. Each is applied, or refused with advice."""

from collections.abc import Mapping
from typing import Any

from zoo.errors import InputError

# What DataCollatorWithFlattening adds to say where the sequences of a row begin.
BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
# These size FlashAttention's launch and change no result.
_LAUNCH_HINTS = ("max_length_q", "max_length_k")

# These values are accepted, as None is, because they ask for what zoo does anyway.
_NEUTRAL = {
    "use_cache": False,
    "output_hidden_states": False,
    "output_attentions": False,
    "output_router_logits": False,
    "return_dict": True,
    "is_causal": True,
}
_ADVICE = {
    "past_key_values": "pass cache=model.new_cache(), and the same cache with the tokens that follow",
    "use_cache": "pass cache=model.new_cache(), and the same cache with the tokens that follow",
    "cache_position": "leave it out: a cache knows its own lengths",
    "rope_deltas": "leave it out: a cache knows its own positions",
    "output_hidden_states": (
        'pass `capture=["embed", *range(len(model.layers) - 1), "final"]`, and `tuple(out.captured.values())` is '
        "transformers' hidden_states"
    ),
    "output_attentions": 'pass `capture="attention"`, and `tuple(out.captured.values())` is transformers\' attentions',
    "output_router_logits": (
        "for the router's loss, pass balance_loss=True with labels. After `routed = []` and "
        "`model.layers[i].mlp.gate.register_forward_hook(lambda gate, args, logits: routed.append(logits))`, "
        "a pass adds the logits of its real tokens, [tokens, experts]"
    ),
    "shift_labels": "pass labels that are aligned with input_ids, such as `shift_labels.roll(1, 1)`; zoo shifts them",
    "return_dict": "leave it out, and read out.logits, out.hidden or out.loss",
    "is_causal": "attention is always causal",
    "num_logits_to_keep": "pass logits_to_keep",
    "token_type_ids": "leave it out",
    "video_metadata": "leave it out: the timestamps are in the ids",
}


def read_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords that mark sequence boundaries. Raises for any other that could change the result."""
    for name, value in keywords.items():
        if name in BOUNDARIES or name in _LAUNCH_HINTS:
            continue
        if name not in _ADVICE:
            raise InputError(f"forward does not take {name}")
        if value is not None and value is not _NEUTRAL.get(name):
            raise InputError(f"forward does not take {name}; {_ADVICE[name]}")
    return {name: keywords[name] for name in BOUNDARIES if keywords.get(name) is not None}
