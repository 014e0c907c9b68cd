"""The keys of generation_config.json: which zoo applies, which change no reply, and which it has to warn about."""

from typing import Any

from zoo.fields import Fields

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_APPLIED = {
    *SAMPLING, "do_sample", "max_new_tokens", "max_length", "stop_strings", "suppress_tokens", "begin_suppress_tokens",
    "bad_words_ids", "no_repeat_ngram_size", "min_new_tokens", "min_length",
}  # fmt: skip

# What zoo does not implement, each with the value at which it does nothing.
_IN_ANY_DECODING: dict[str, Any] = {
    "num_beams": 1, "num_return_sequences": 1, "max_time": None, "sequence_bias": None, "guidance_scale": 1,
    "forced_bos_token_id": None, "forced_eos_token_id": None, "forced_decoder_ids": None, "force_words_ids": None,
    "constraints": None, "exponential_decay_length_penalty": None, "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0, "remove_invalid_values": False, "token_healing": False, "dola_layers": None,
    "watermarking_config": None,
}  # fmt: skip
_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_IN_GREEDY_DECODING = {"penalty_alpha": 0}
_IN_BEAM_SEARCH = {"length_penalty": 1, "early_stopping": False, "num_beam_groups": 1, "diversity_penalty": 0}
DECODING = {*_APPLIED, *_IN_ANY_DECODING, *_IN_SAMPLING, *_IN_GREEDY_DECODING, *_IN_BEAM_SEARCH}

# These name tokens, or say how transformers computes a reply and what it returns beside it.
_OTHER = {
    "eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version",
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "return_legacy_cache", "low_memory",
    "prefill_chunk_size", "compile_config", "disable_compile", "continuous_batching_config", "renormalize_logits",
    "output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate",
    "use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "speculation_type",
    "assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "assistant_ensemble_weight",
    "target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size",
    "attn_implementation", "trust_remote_code",
}  # fmt: skip


def unapplied(fields: Fields) -> list[str]:
    """Returns the keys that zoo ignores though their values would change a reply, and those that it does not know."""
    neutral = _IN_ANY_DECODING | (_IN_SAMPLING if fields.flag("do_sample", False) else _IN_GREEDY_DECODING)
    if fields.values.get("num_beams") not in (None, 1):
        neutral |= _IN_BEAM_SEARCH

    def matters(key: str, value: Any) -> bool:
        if key in neutral:
            return value not in (None, [], {}, neutral[key])
        return bool(value) and key not in DECODING | _OTHER and not key.startswith("_")

    return [key for key, value in fields.values.items() if matters(key, value)]
