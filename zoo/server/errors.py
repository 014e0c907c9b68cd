"""Errors in OpenAI's shape."""

import logging
from typing import Any

from fastapi.responses import JSONResponse

from zoo.errors import CacheFullError, InputError, ZooError


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ZooError) and isinstance(error, (InputError, CacheFullError, MemoryError)):
            return cls(400, str(error))
        if isinstance(error, RecursionError):
            return cls(400, "the request is nested too deeply")
        logging.getLogger("zoo").error(f"a request failed: {type(error).__name__}: {error}")
        return cls(500, str(error) if isinstance(error, ZooError) else "the server failed; its log says why")

    @property
    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body, self.status, headers)
