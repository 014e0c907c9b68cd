"""The routes."""

import asyncio
import contextlib
import datetime
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import prometheus_client
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from zoo.server.errors import ApiError
from zoo.server.exchange import Exchange, error_response
from zoo.server.protocols import BODY_OF_ROUTE
from zoo.server.protocols.responses import STATELESS
from zoo.server.protocols.tokens import tokenizer_info
from zoo.server.service import Service


def build(service: Service) -> FastAPI:
    served, started = service.served, int(time.time())

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.background.start()
        yield
        await asyncio.to_thread(service.close)

    async def admit(request: Request) -> None:
        served.policy.admit(request)

    app, guarded = FastAPI(lifespan=lifespan, openapi_url=None), [Depends(admit)]
    if origins := served.policy.allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])

    @app.exception_handler(ApiError)
    async def api_error(request: Request, error: ApiError) -> Response:
        return error_response(request.url.path, error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        is_about_storage = request.url.path.startswith(("/v1/responses/", "/v1/conversations"))
        message = STATELESS if is_about_storage else str(error.detail)
        return error_response(request.url.path, ApiError(error.status_code, message))

    @app.get("/health")
    async def health() -> Response:
        if not service.background.is_alive:
            raise ApiError(500, "the engine has stopped")
        return JSONResponse({"status": "ok", "requests": service.open_requests})

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/tokenizer_info", dependencies=guarded)
    async def tokenizer() -> Response:
        return JSONResponse(tokenizer_info(served))

    def card(name: str) -> dict[str, Any]:
        """It has the fields of OpenAI, of vLLM and of Anthropic."""
        return {
            "id": name, "object": "model", "created": started, "owned_by": "zoo",
            "parent": served.name if name in served.adapters else None,
            "max_model_len": served.model.config.context_length,
            "type": "model", "display_name": name, "lifecycle": "active",
            "created_at": datetime.datetime.fromtimestamp(started, datetime.UTC).isoformat(),
        }  # fmt: skip

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        cards = list(map(card, [served.name, *served.adapters]))
        return JSONResponse({"object": "list", "data": cards, "has_more": False})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def one_model(name: str) -> Response:
        served.resolve(name)
        return JSONResponse(card(name))

    def exchange_for(route: str) -> Callable[[], Awaitable[Response]]:
        async def exchange() -> Response:
            return Exchange(service, route, BODY_OF_ROUTE[route])

        return exchange

    for route in BODY_OF_ROUTE:
        app.post(route, dependencies=guarded)(exchange_for(route))
    return app
