"""A reply as the commands write it."""

import dataclasses
import math
from typing import Any

from zoo.replies.reply import Reply

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def reply_fields(reply: Reply, *, with_prompt_ids: bool) -> dict[str, Any]:
    """Returns the fields of `Reply` that say what it is, without those that were not asked for."""
    fields: dict[str, Any] = {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tool_calls": list(map(dataclasses.asdict, reply.tool_calls)),
        "finish_reason": reply.finish_reason,
        "stop_reason": reply.stop_reason,
        "prompt_tokens": reply.prompt_tokens,
        "tokens": reply.tokens,
    }
    if with_prompt_ids or reply.prompt_logprobs:
        fields["prompt_token_ids"] = list(reply.prompt_token_ids)
    for name in ("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"):
        if (values := getattr(reply, name)) is not None:
            fields[name] = list(map(finite, values))
    return fields


def finite(logprob: Any) -> Any:
    """Returns a log-probability, or a mapping to some, with a number in place of minus infinity."""
    if isinstance(logprob, dict):
        return {token: finite(value) for token, value in logprob.items()}
    return logprob if logprob is None or math.isfinite(logprob) else _LEAST_LOGPROB
