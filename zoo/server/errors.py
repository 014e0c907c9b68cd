"""What a client is told of an error."""

import logging
from typing import Any

from zoo.errors import CacheFullError, InputError, PromptTooLongError, ZooError


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message.encode(errors="replace").decode())
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, (PromptTooLongError, CacheFullError)):
            # Clients go by the code or by one of these two wordings, and then shorten the conversation.
            message = f"the prompt is too long, and exceeds the available context size: {error}"
            return cls(400, message, "context_length_exceeded")
        if isinstance(error, ZooError) and isinstance(error, (InputError, MemoryError)):
            return cls(400, str(error))
        if isinstance(error, RecursionError):
            return cls(400, "the request is nested too deeply")
        logging.getLogger("zoo").error(f"a request failed: {type(error).__name__}: {error}")
        return cls(500, str(error) if isinstance(error, ZooError) else "the server failed; its log says why")

    @property
    def headers(self) -> dict[str, str] | None:
        retry = {"Retry-After": "1"}
        return {401: {"WWW-Authenticate": "Bearer"}, 429: retry, 503: retry}.get(self.status)

    def for_openai(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kinds = {
            401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large",
            429: "rate_limit_error", 500: "api_error", 503: "overloaded_error",
        }  # fmt: skip
        return {
            "type": "error",
            "error": {"type": kinds.get(self.status, "invalid_request_error"), "message": str(self)},
        }
