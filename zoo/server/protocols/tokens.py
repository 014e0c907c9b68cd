"""vLLM's /tokenize, /detokenize and /tokenizer_info."""

from typing import Any

from zoo.server.errors import ApiError
from zoo.server.protocols.base import Json, QueryBody, RunTask
from zoo.server.protocols.chat import Templating
from zoo.server.protocols.logprobs import TokenWriter
from zoo.server.served import GenerationRequest, Served


class TokenizeBody(QueryBody, Templating):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def answer(self, served: Served, run: RunTask) -> Json:
        vocabulary = served.model._reader.require_vocabulary()
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "give either prompt or messages", param="prompt")
        if self.prompt is not None:
            served.policy.check_text_to_tokenize(self.prompt)
            ids = vocabulary.encode(self.prompt, add_special_tokens=self.add_special_tokens is not False)
        elif self.add_special_tokens:
            raise ApiError(400, "the chat template adds its own special tokens", param="add_special_tokens")
        else:
            ids = served.token_ids(GenerationRequest(self.model, self.templating(), self.messages))
        texts = list(map(TokenWriter(vocabulary).text, ids)) if self.return_token_strs else None
        context = served.model.config.context_length
        return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": texts}


class DetokenizeBody(QueryBody):
    tokens: list[int]

    def answer(self, served: Served, run: RunTask) -> Json:
        reader = served.model._reader
        return {
            "prompt": reader.require_vocabulary().decode(reader.checked_ids(self.tokens), skip_special_tokens=False)
        }


def tokenizer_info(served: Served) -> Json:
    """With this, lm-evaluation-harness needs no tokenizer of its own."""
    reader = served.model._reader
    return {**reader.named_tokens, "chat_template": reader.template.source if reader.template else None}
