"""One module for each protocol. Each only translates: a body to a request, and events to a response."""

from zoo.server.protocols.anthropic import CountTokensBody, MessagesBody
from zoo.server.protocols.base import Body
from zoo.server.protocols.chat import ChatBody
from zoo.server.protocols.completions import CompletionBody
from zoo.server.protocols.responses import ResponsesBody
from zoo.server.protocols.retrieval import EmbeddingsBody, RerankBody
from zoo.server.protocols.tokens import DetokenizeBody, TokenizeBody

BODY_OF_ROUTE: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountTokensBody,
    "/v1/embeddings": EmbeddingsBody,
    **dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank"], RerankBody),  # as Jina's, Cohere's and vLLM's clients ask
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
